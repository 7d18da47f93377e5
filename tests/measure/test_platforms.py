"""Other C libraries and systems, through stand-ins for what psutil answers there."""

import ctypes
from types import SimpleNamespace

import psutil
import pytest

from memguard.measure.counters import heap
from memguard.measure.counters.peaks import PeakWatch
from memguard.measure.counters.reader import Counters
from memguard.records.units import GIB, MIB


@pytest.fixture(autouse=True)
def _through_psutil(monkeypatch):
    """Also where another test has imported memray."""
    monkeypatch.setattr(heap, "_mallinfo2", lambda: None)


@pytest.fixture
def _unknown_allocator():
    heap.heap_is_counted.cache_clear()
    yield
    heap.heap_is_counted.cache_clear()


@pytest.mark.parametrize("is_known", [True, False], ids=["by its version", "by its answers"])
@pytest.mark.parametrize("start", [GIB, 3 * GIB, 7 * GIB])
def test_counters_of_32_bits_are_unwrapped(is_known, start, monkeypatch):
    def sign_extended(size):
        return ctypes.c_uint64(ctypes.c_int32(size).value).value

    def heap_info():
        return SimpleNamespace(heap_used=200 * MIB, mmap_used=sign_extended(size - 200 * MIB))

    monkeypatch.setattr(psutil, "heap_info", heap_info, raising=False)
    monkeypatch.setattr(heap, "process_counters", lambda *_: [size + 5 * GIB, size + 100 * MIB])
    monkeypatch.setattr(heap, "_has_narrow_counters", lambda: is_known)
    monkeypatch.setattr(heap.Pools, "correct", lambda _, counted: counted)
    reader = heap.Heap()
    for size in [*range(start, 12 * GIB, 700 * MIB), 500 * MIB]:
        assert reader.in_use() == size


@pytest.mark.usefixtures("_unknown_allocator")
def test_on_windows_the_heap_is_never_walked(monkeypatch):
    walks = []
    monkeypatch.setattr(psutil, "heap_info", lambda: walks.append(1), raising=False)
    monkeypatch.setattr(heap, "sys", SimpleNamespace(platform="win32"))

    reading = Counters(None).read()
    PeakWatch(None, heap=True).stop()

    assert (walks, reading.exact) == ([], False)


@pytest.mark.parametrize(
    ("denied", "words", "is_counted"),
    [
        (["memory_full_info"], "resident memory stands in", True),
        (["memory_full_info", "memory_info"], "would go unseen", False),
    ],
)
def test_a_worker_that_cannot_be_read_is_mentioned(denied, words, is_counted, monkeypatch):
    def deny(_):
        raise psutil.AccessDenied

    counters, worker = Counters(None), SimpleNamespace(pid=psutil.Process().pid)
    monkeypatch.setattr("memguard.measure.counters.workers.children", lambda: {worker.pid})
    for name in denied:
        monkeypatch.setattr(psutil.Process, name, deny)

    assert (counters.read_workers() > 0) == is_counted
    (remark,) = counters.remarks
    assert words in remark


def test_one_slow_read_of_mallocs_counters_does_not_put_resident_memory_in_their_place(monkeypatch):
    from memguard.measure.counters import reader

    if not reader.heap_is_counted():
        pytest.skip("malloc's counters do not work here")
    clock = iter([0, 0.1, 1, 1, 2, 2.1, 3, 3.1])  # as each read begins and ends
    monkeypatch.setattr(reader.clocks, "thread_time", lambda: next(clock))
    counters = reader.Counters(None)
    assert [counters.read().exact for _ in range(5)] == [True, True, True, True, False]
