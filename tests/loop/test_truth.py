"""Real memory that was once overlooked or misnamed."""

import sys

import pytest

import memguard
from tests.findings import the_finding
from tests.programs import TORCH, first_only, result_of, run_python, write_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")

PRELUDE = """
    import json, numpy as np, torch
    import memguard

    MIB, kept = 2**20, []

    def watch(step, epochs=10, steps=8):
        with memguard.watch(torch.nn.Linear(1, 1), log_dir=None) as guard:
            for epoch in guard.epochs(range(epochs)):
                for index in range(steps):
                    step(epoch * steps + index)
                    guard.step()
        found = (*guard.report.findings, *guard.report.notes)
        print(json.dumps([[f.kind, f.status, f.holder, f.help] for f in found]))
"""


def findings(program):
    pytest.importorskip("torch")
    return result_of(write_program(PRELUDE + program), preload=TORCH)


def test_shared_pages_count():
    found = findings("""
    import mmap
    def step(_):
        kept.append(mmap.mmap(-1, 3 * MIB))
        kept[-1].write(b"x" * 3 * MIB)
    watch(step)
    """)
    assert [each[1:3] for each in found] == [["confirmed", "kept"]]


def test_arrows_pool_counts():
    pytest.importorskip("pyarrow")
    found = findings("""
    import pyarrow as pa, pyarrow.compute as pc
    column = pa.array(np.ones(MIB // 4))
    watch(lambda step: kept.append(pc.add(column, step)))
    """)
    assert [each[:3] for each in found] == [["holder-growth", "confirmed", "kept"]]


@pytest.mark.parametrize(
    ("start", "longer"),
    [
        ("pa.table({'x': column})", "pa.concat_tables([log, pa.table({'x': new})])"),
        ("pa.chunked_array([column])", "pa.chunked_array([*log.chunks, new])"),
    ],
)
def test_one_arrow_object_that_gets_longer_is_named(start, longer):
    pytest.importorskip("pyarrow")
    found = findings(f"""
    import pyarrow as pa, pyarrow.compute as pc
    column = pa.array(np.ones(MIB // 4))
    log = {start}
    def step(number):
        global log
        new = pc.add(column, number)
        log = {longer}
    watch(step)
    """)
    assert [each[:3] for each in found] == [["holder-growth", "confirmed", "log"]]


@pytest.mark.slow
def test_a_cache_of_the_standard_library_is_named():
    found = findings("""
    import linecache
    def step(number):
        linecache.cache[f"<made {number}>"] = (0, None, ["x" * MIB], "")
    watch(step, epochs=12)
    """)
    assert [each[2] for each in found] == ["linecache.cache"]


def test_garbage_that_owns_native_memory_is_garbage():
    found = findings("""
    import gc, sqlite3
    class Reader:
        def __init__(self):
            self.me, self.table = self, sqlite3.connect(":memory:")
            self.table.execute("create table t as select zeroblob(2 << 20)")
    gc.set_threshold(20_000)
    watch(lambda _: Reader())
    """)
    assert [each[0] for each in found] == ["cycle-garbage"]


def test_a_recurrent_state_with_many_small_nodes_is_named():
    found = findings("""
    cell, state = torch.nn.RNN(4, 64), None
    def step(_):
        global state
        state = cell(torch.ones(30, 16, 4), state)[1]
    watch(step, epochs=8, steps=16)
    """)
    assert [each[:3] for each in found] == [["graph-retained", "confirmed", "state"]]


def test_a_buffer_whose_pages_fill_is_bounded_and_no_allocators_cache():
    found = findings("""
    replay = np.zeros((200, 2 * MIB), "u1")
    watch(lambda step: replay[step].fill(1))
    """)
    assert [each[:3] for each in found] == [["holder-growth", "bounded", "replay"]]


def test_lists_under_a_fixed_set_of_keys_outgrow_the_bound_of_their_slots():
    by_label = {label: [b"x" * 50_000 + bytes([label])] for label in range(49)}
    with memguard.watch(None, log_dir=None) as guard:
        for _ in guard.epochs(range(9)):
            for label in range(50):
                by_label.setdefault(label, []).append(b"x" * 50_000 + bytes([label]))
    finding = the_finding(guard)
    assert (finding.holder, finding.status, finding.bound) == ("by_label[*]", "confirmed", "")


def test_batches_that_get_larger_in_each_epoch_are_no_leak():
    np = pytest.importorskip("numpy")
    with memguard.watch(None, log_dir=None) as guard:
        for epoch in guard.epochs(range(10)):
            for batch in (np.ones((epoch + 1) * 2**20, "u1") for _ in range(3)):
                batch.sum()
    assert guard.report.findings == []


@pytest.mark.parametrize(
    ("then", "last"),
    first_only(
        ("", "no leak found in 72 epochs over 9 fits"),
        ("watch(lambda _: kept.append(np.ones(MIB)))", "kept grows"),
        ("raise KeyError('elsewhere')", "KeyError"),
    ),
)
def test_the_last_line_of_a_search_covers_every_fit_unless_there_is_news_since(then, last):
    pytest.importorskip("torch")
    program = f"""
    for _ in range(9):
        watch(lambda _: None, epochs=8)
    {then}
    """
    done = run_python(write_program(PRELUDE + program))
    assert last in done.stderr.splitlines()[-1]
