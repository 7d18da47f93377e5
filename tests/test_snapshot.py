"""``memguard.snapshot``, and the holders and peaks of a report."""

import mmap
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import memguard
from memguard.guard.phase_peaks import PhasePeaks
from memguard.records import Holder, Memory, Peak, Phase
from memguard.records.observations import Batch, BatchPair, Reading
from tests.programs import result_of, write_program
from tests.reporting.made_up import HOSTILE, summary

KIB, MIB = 1 << 10, 1 << 20


class Box:
    pass


def sizes(snapshot, name):
    """In MiB, of the holders under one variable."""
    return {h.path: round(h.bytes / MIB) for h in snapshot.holders if h.path.startswith(name)}


def test_an_anonymous_mapping_is_memory_and_a_mapped_file_is_not():
    store = Box()
    store.anonymous = np.frombuffer(mmap.mmap(-1, 8 * MIB), "u1")
    store.file = np.memmap("rows", "u1", "w+", shape=8 * MIB)
    store.anonymous[:] = store.file[:] = 1
    assert sizes(memguard.snapshot(), "store") == {"store.anonymous": 8}


def test_each_byte_is_listed_once_under_the_variable_that_holds_it():
    store = Box()
    store.table, store.rows = np.ones(8 * MIB, "u1"), [np.ones(MIB, "u1") for _ in range(3)]
    store.view = store.table[:10]
    snapshot = memguard.snapshot()
    assert sizes(snapshot, "store") == {"store.table": 8, "store.rows": 3}
    assert snapshot.holders == sorted(snapshot.holders, key=lambda holder: -holder.bytes)
    assert "8.0 MiB  store.table" in str(snapshot) == repr(snapshot)


def test_a_model_is_one_holder_and_its_optimizer_is_not_charged_the_weights():
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    for _ in range(5):
        net = torch.nn.Sequential(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    net.outputs = [torch.ones(MIB // 2)]
    snapshot = memguard.snapshot()
    assert sizes(snapshot, "net") == {"net": 4, "net.outputs": 2}
    assert not sizes(snapshot, "optimizer"), optimizer


def test_nor_is_a_keras_optimizer():
    keras = pytest.importorskip("keras")
    net = keras.Sequential([keras.Input([1024]), keras.layers.Dense(1024)])
    optimizer = keras.optimizers.SGD()
    optimizer.build(net.trainable_variables)
    snapshot = memguard.snapshot()
    assert sum(sizes(snapshot, "net").values()) == 4
    assert not sizes(snapshot, "optimizer")


def test_a_difference_has_what_grew_by_how_much_it_grew():
    store = Box()
    store.same, store.gone, store.grows = bytes(4 * MIB), bytes(5 * MIB), [bytes(3 * MIB)]
    earlier = memguard.snapshot()
    store.grows.append(bytes(2 * MIB))
    store.new, store.gone = bytes(MIB), None
    growth = memguard.snapshot().since(earlier)
    assert sizes(growth, "store") == {"store.grows": 2, "store.new": 1}
    assert "shrank     5.0 MiB  store.gone" in str(growth)
    with pytest.raises(ValueError, match="not differences"):
        growth.since(earlier)


def test_a_holder_that_was_too_small_to_list_is_not_new():
    store = Box()
    vars(store).update({f"large{n}": bytes(70 * KIB) for n in range(700)}, small=[bytes(60 * KIB)])
    earlier = memguard.snapshot()
    store.small.append(bytes(10 * KIB))
    for number in range(700):
        delattr(store, f"large{number}")
    later = memguard.snapshot()
    assert (sizes(earlier, "store.small"), sizes(later, "store")) == ({}, {"store.small": 0})
    assert not sizes(later.since(earlier), "store")


def test_a_snapshot_keeps_nothing_alive():
    table = np.ones(MIB)
    reference, snapshot = weakref.ref(table), memguard.snapshot()
    del table
    assert (reference(), sizes(snapshot, "table")) == (None, {"table": 8})


def test_a_snapshot_imports_no_framework():
    source = """
        import json, sys, memguard
        text = "x" * 2**22
        path = memguard.snapshot().holders[0].path
        print(json.dumps([path, sorted({"numpy", "torch", "keras"} & sys.modules.keys())]))
    """
    assert result_of(write_program(source)) == ["text", []]


def test_a_steady_run_reports_its_holders_and_the_phase_of_its_peak():
    source = """
        import json, memguard, numpy as np
        spare = np.ones(2**22)
        with memguard.watch({}, log_dir="logs") as guard:
            for _ in guard.epochs(range(3)):
                np.ones(2**24).sum()
                guard.step()
        assert memguard.load_report("logs").holders == guard.report.holders
        print(json.dumps([guard.report.to_dict(), str(guard.report)]))
    """
    report, text = result_of(write_program(source))
    holder, peak = report["holders"][0], report["peaks"][0]
    assert (holder["path"], holder["device"], holder["bytes"] // MIB) == ("spare", "cpu", 32)
    assert (peak["phase"], peak["exact"]) == ("train", True)
    resident = report["samples"][-1]["memory"]["cpu"]["resident"]
    assert peak["bytes"] - resident == pytest.approx(128 * MIB, rel=0.1)
    assert "32.0 MiB  spare" in text
    assert "MiB during the loop" in text


def test_a_phase_that_sets_no_record_gets_a_lower_bound():
    def reading(in_use, peak):
        return Reading(0, {"cuda:0": Memory(in_use, 1000, peak)})

    peaks = PhasePeaks()
    peaks.note(Phase.TRAIN, reading(100, 100), reading(200, 900))
    peaks.note(Phase.VALIDATION, reading(200, 900), reading(200, 900))
    peaks.note_batches([BatchPair(Phase.VALIDATION, "cuda:0", Batch(300), Batch(50))])
    peaks.note(Phase.CHECKPOINT, reading(200, 900), reading(200, 400))  # the user has reset it
    assert [(p.phase, p.bytes, p.exact) for p in peaks.peaks(between_fits=False)] == [
        ("train", 900, True),
        ("validation", 500, False),
        ("checkpoint", 400, True),
    ]


def test_a_record_from_phases_that_were_not_read_still_counts():
    def reading(peak):
        return Reading(0, {"cuda:0": Memory(100, 1000, peak)})

    peaks = PhasePeaks()
    peaks.note(Phase.VALIDATION, reading(100), reading(300))
    peaks.note(None, reading(300), reading(900))
    assert peaks.peaks(between_fits=False) == (Peak(Phase.VALIDATION, 900, "cuda:0", exact=False),)


def test_ranks_share_one_list_in_the_text_and_on_the_page():
    ranks = [
        summary(
            rank=rank,
            holders=(
                Holder("cache", (2 + rank) * MIB, f"cuda:{rank}"),
                Holder(HOSTILE, MIB),
            ),
            peaks=(Peak(Phase.VALIDATION, (5 + rank) * MIB),),
        )
        for rank in range(2)
    ]
    report = memguard.Report.merge(ranks)
    assert report.holders == [Holder("cache", 3 * MIB, "cuda:1", 1), Holder(HOSTILE, MIB)]
    assert "cpu: at least 6.0 MiB during validation\n" in f"{report}\n"
    page = report._repr_mimebundle_()["text/html"]
    assert all(words in page for words in ("cache (cuda:1, rank 1)", "at least 6.0 MiB"))
    assert "<img" not in page


def test_an_old_log_gives_the_holders_that_it_has(tmp_path):
    lines = (Path(__file__).parent / "reporting/format-1.jsonl").read_text().splitlines(True)
    (tmp_path / "rank0-pid1.jsonl").write_text("".join(lines[:5]))  # its last lines list none
    report = memguard.load_report(tmp_path)
    assert (report.holders, report.peaks) == ([Holder("model.val_outputs", 28 * MIB)], [])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
def test_shared_pages_are_in_use_too():
    program = """
    import json, mmap, memguard
    before, pages = memguard.snapshot(), mmap.mmap(-1, 64 * 2**20)
    for start in range(0, len(pages), mmap.PAGESIZE):
        pages[start] = 1
    print(json.dumps(str(memguard.snapshot().since(before))))
    """
    (gained,) = re.findall(r"cpu: ([\d.]+) MiB more in use", result_of(write_program(program)))
    assert float(gained) == pytest.approx(64, abs=4)
