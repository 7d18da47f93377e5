"""Kills, other allocators, shattered heaps and very long runs, each in a process of its own."""

import ctypes.util
import signal
import sys

import pytest

import memguard
from memguard.records.units import MIB
from tests.programs import result_of, run_python, write_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="about glibc and signals")

LEAK = """
    import json, os, sys, psutil, memguard

    {prepare}
    kept = []
    with memguard.watch(None) as guard:
        for epoch in guard.epochs(range(10)):
            kept.append(b"x" * 2**22)
            {each_epoch}
    report = guard.report
    print(json.dumps([[(f.holder, f.growth_bytes) for f in report.findings], report.remarks]))
"""
THE_LEAK = [["kept", pytest.approx(4 * MIB, rel=0.01)]]


def leaking(prepare="", each_epoch=""):
    return write_program(LEAK.format(prepare=prepare, each_epoch=each_epoch))


def test_after_sigkill_the_log_has_the_findings():
    done = run_python(leaking(each_epoch="epoch == 8 and os.kill(os.getpid(), 9)"))
    assert done.returncode == -signal.SIGKILL
    report = memguard.load_report("memguard_logs")
    assert (report.outcome, [finding.holder for finding in report.findings]) == ("killed", ["kept"])


def test_without_heap_counters_holders_are_still_named():
    findings, (remark,) = result_of(leaking(prepare="del psutil.heap_info, psutil.heap_trim"))
    assert findings == THE_LEAK
    assert "small native leaks and fragmentation go unseen" in remark


def test_with_jemalloc_preloaded():
    library = ctypes.util.find_library("jemalloc") or pytest.skip("needs jemalloc")
    findings, (remark,) = result_of(leaking(), LD_PRELOAD=library)
    assert findings == THE_LEAK
    assert "resident memory stands in" in remark


@pytest.mark.slow
def test_a_heap_with_millions_of_free_chunks():
    prepare = "chunks = [bytes(520) for _ in range(3_000_000)]; del chunks[::2]"
    assert result_of(leaking(prepare))[0] == THE_LEAK


def test_heap_counters_that_stall_are_not_read_again_at_each_boundary():
    prepare = """import time
    from memguard.measure.counters import heap
    counted, reads = heap.Heap.in_use, []

    def stalling(self):
        reads.append(time.thread_time())
        while time.thread_time() < reads[-1] + 0.3:
            pass
        return counted(self)

    heap.Heap.in_use = stalling"""
    each_epoch = "[guard.step() for _ in range(50)]; assert len(reads) == 2, reads"
    assert result_of(leaking(prepare, each_epoch))[0] == THE_LEAK


FRAGMENTING = """
    import ctypes, json, sys, psutil, memguard

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    resident = []
    with memguard.watch(None, fix=sys.argv[1]) as guard:
        for epoch in guard.epochs(range(9)):
            resident.append(psutil.Process().memory_info().rss)
            size = 70_000 + 4_000 * epoch  # too large for the holes that earlier epochs left
            for block in [ctypes.memset(libc.malloc(size), 1, size) for _ in range(300)]:
                libc.realloc(block, 16)
    report = guard.report
    print(json.dumps([[f.kind for f in report.findings + report.notes], resident]))
"""


def test_fragmentation_is_told_from_a_leak_and_trimmed():
    kinds, resident = result_of(write_program(FRAGMENTING), "off")
    assert kinds == ["fragmentation"]
    assert resident[-1] - resident[-4] > 60 * MIB
    _, resident = result_of(write_program(FRAGMENTING), "safe")
    assert resident[-1] - resident[-4] < 20 * MIB


def test_memguards_own_memory_is_bounded():
    program = """
        import json, psutil, sys, memguard

        def in_use():
            heap = psutil.heap_info()
            return heap.heap_used + heap.mmap_used + 56 * sys.getallocatedblocks()

        levels = []
        with memguard.watch(None, log_dir="logs") as guard:
            for epoch in guard.epochs(range(6001)):
                if epoch % 3000 == 0:
                    levels.append(in_use())
        print(json.dumps(levels))
    """
    start, middle, end = result_of(write_program(program))
    assert end - start < 10 * MIB
    assert end - middle < MIB
