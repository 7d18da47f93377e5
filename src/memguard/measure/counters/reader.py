"""The counters: cheap totals for the host, each device and the loader workers."""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from memguard import runtimes
from memguard.measure.counters import nvml
from memguard.measure.counters.heap import Heap, heap_is_counted
from memguard.measure.counters.kernel import process_counters
from memguard.measure.counters.limits import HostLimits
from memguard.observations import Reading
from memguard.records import HOST, Limit, Memory
from memguard.runtimes.base import DeviceCounters
from memguard.units import MIB

_PYTHON_BLOCK = 56  # a typical small object; these bypass malloc
_QUICK_HEAP_READ = 0.002  # seconds
_SLOW_HEAP_READ = 0.005
_STALL = 0.025
_PATIENCE_WITH_SLOW_HEAP = 400  # times the last read's duration, until the next
_WORKERS_BY_RESIDENT = (
    "the private memory of child processes cannot be read here, so their resident memory stands in"
)
_HEAP_UNCOUNTED = (
    "malloc's counters do not work with this allocator, so resident memory stands in: "
    "holders are still named, but small native leaks and fragmentation go unseen"
)
_WORKERS_UNREAD = "the memory of a child process cannot be read, so a leak in it would go unseen"


def anonymous_rss(process: psutil.Process) -> int:
    info = process.memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def _host_counters(process: psutil.Process) -> tuple[int, int, int | None]:
    """Anonymous pages, shared ones, which psutil lumps with mapped files, and private mappings."""
    found = process_counters("RssAnon", "RssShmem", "VmData") if sys.platform == "linux" else None
    return (found[0], found[1], found[2]) if found else (anonymous_rss(process), 0, None)


def peak_rss() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def device_counters() -> dict[str, DeviceCounters]:
    return {name: c for runtime in runtimes.loaded() for name, c in runtime.devices().items()}


class Counters:
    """Reads the counters of this process."""

    def __init__(self, memory_limit: int | None) -> None:
        self.remarks: set[str] = set()  # what could not be read
        self._process = psutil.Process()
        self._limits = HostLimits(memory_limit)
        self._malloc = Heap()
        self._heap = self._resident_then = 0
        self._next_heap_read = self._heap_cost = 0.0
        self._blocks = self._resident_at_blocks = 0
        self._ours = self._workers = 0
        self._workers_copied = 0

    def read(self, *, thorough: bool = False, insist: bool = False) -> Reading:
        """``thorough`` recounts Python's small objects, which costs a millisecond for each GiB.

        ``insist`` reads malloc's counters even if that has been slow, short of a real stall.
        """
        resident, shared, mapped = _host_counters(self._process)
        if thorough or abs(resident - self._resident_at_blocks) > 2 * MIB:
            self._blocks, self._resident_at_blocks = sys.getallocatedblocks(), resident
        in_use, exact = self._host_in_use(resident, insist)
        limit = self._limits.tightest(resident + self._workers, shared)
        memory = {HOST: Memory(in_use - self._ours, resident, peak_rss(), limit)}
        for name, device in device_counters().items():
            memory[name] = Memory(
                device.in_use, device.reserved, device.peak, _device_limit(device)
            )
        return Reading(
            time.time(), memory, exact, None, self._blocks * _PYTHON_BLOCK, shared, mapped
        )

    @property
    def is_heap_quick(self) -> bool:
        """Whether malloc's counters can be polled."""
        return self._heap_cost < _QUICK_HEAP_READ

    @contextmanager
    def discounting(self) -> Iterator[None]:
        """Leave out what a heap walk keeps, and the pages that it makes forked workers copy."""
        self.read_workers()
        before, workers = self.read(thorough=True, insist=True), self._workers
        yield
        after = self.read(thorough=True, insist=True)
        if before.exact and after.exact:
            self._ours += max(0, after.memory[HOST].in_use - before.memory[HOST].in_use)
        if self.read_workers() is not None:
            self._workers_copied += max(0, self._workers - workers)

    def _host_in_use(self, resident: int, insist: bool) -> tuple[int, bool]:
        if not heap_is_counted():
            self.remarks.add(_HEAP_UNCOUNTED)
            return resident, False
        # Reading walks malloc's free lists while it holds their locks, so a long read backs off.
        exact = time.monotonic() >= self._next_heap_read or (insist and self._heap_cost < _STALL)
        if exact:
            started = time.thread_time()
            self._heap, self._resident_then = self._malloc.in_use(), resident
            self._heap_cost, self._next_heap_read = time.thread_time() - started, 0.0
            if self._heap_cost > _SLOW_HEAP_READ:
                self._next_heap_read = time.monotonic() + self._heap_cost * _PATIENCE_WITH_SLOW_HEAP
        return self._heap + resident - self._resident_then + self._blocks * _PYTHON_BLOCK, exact

    def read_workers(self) -> int | None:
        """Private memory only: a forked worker's resident memory is mostly the parent's."""
        children = multiprocessing.active_children()
        self._workers = sum(self._private_bytes(child.pid) for child in children)
        return self._workers - self._workers_copied if children else None

    def _private_bytes(self, pid: int | None) -> int:
        try:
            process = psutil.Process(pid)
            try:
                return int(process.memory_full_info().uss)
            except psutil.AccessDenied:  # macOS keeps this to root
                resident = anonymous_rss(process)
                self.remarks.add(_WORKERS_BY_RESIDENT)
                return resident
        except psutil.AccessDenied:
            self.remarks.add(_WORKERS_UNREAD)
        except psutil.Error:  # it has just exited
            pass
        return 0


def _device_limit(device: DeviceCounters) -> Limit | None:
    """What the allocator has reserved but not handed out is still free for this program."""
    if device.uuid and (whole := nvml.device_limit(device.uuid)):
        return Limit("device", whole.total, max(0, whole.used - device.reserved) + device.in_use)
    if device.capacity:
        return Limit("device", device.capacity, device.in_use)
    # TensorFlow reserves nearly the whole device at the start, so only NVML's total is of use.
    whole = nvml.sole_device_limit()
    return Limit("device", whole.total, device.in_use) if whole else None
