"""The counters: cheap totals for the host, each device and the loader workers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import psutil

from memguard import runtimes
from memguard.interpreter import clocks
from memguard.measure.counters.cards import Cards
from memguard.measure.counters.heap import Heap, heap_is_counted
from memguard.measure.counters.limits import HostLimits, tightest
from memguard.measure.counters.process import own_use
from memguard.measure.counters.workers import WorkerMemory
from memguard.records import HOST, Memory
from memguard.records.observations import Reading
from memguard.records.units import MIB
from memguard.runtimes.base import DeviceCounters

_PYTHON_BLOCK = 56  # a typical small object; these bypass malloc
_QUICK_HEAP_READ = 0.002  # seconds
_SLOW_HEAP_READ = 0.005
_STALL = 0.025
_PATIENCE_WITH_SLOW_HEAP = 400  # times the last read's duration, until the next
_HEAP_UNCOUNTED = (
    "malloc's counters do not work with this allocator, so resident memory stands in: "
    "holders are still named, but small native leaks and fragmentation go unseen"
)


def device_counters(failures: dict[str, str] | None = None) -> dict[str, DeviceCounters]:
    """Of the devices that can be read. The others are noted in ``failures``, with the reason."""
    return {n: c for runtime in runtimes.loaded() for n, c in runtime.devices(failures).items()}


def high_water_marks() -> dict[str, int]:
    """The most that each device has ever had in use, and the host resident."""
    marks = {name: device.peak for name, device in device_counters().items()}
    return marks | {HOST: own_use(psutil.Process()).peak}


class Counters:
    """Reads the counters of this process."""

    def __init__(self, memory_limit: int | None) -> None:
        self.remarks: set[str] = set()  # what could not be read
        self.on_unreadable: Callable[[dict[str, str]], None] | None = None  # hears of a device once
        self._unreadable: dict[str, str] = {}
        self._heard_of: set[str] = set()
        self._process = psutil.Process()
        self._limits = HostLimits(memory_limit)
        self._cards = Cards()
        self._malloc = Heap()
        self._heap = self._resident_then = 0
        self._next_heap_read = self._heap_cost = self._last_heap_cost = 0.0
        self._blocks = self._resident_at_blocks = 0
        self._workers = WorkerMemory(self.remarks)
        self._ours = self._our_pages = 0
        self._our_peaks: dict[tuple[str, int], int] = {}  # by gauge and peak: the one it displaced

    def read(self, *, thorough: bool = False, insist: bool = False) -> Reading:
        """``thorough`` recounts Python's small objects, which costs a millisecond for each GiB.

        ``insist`` reads malloc's counters even if that has been slow, short of a real stall.
        """
        own = own_use(self._process)
        if thorough or abs(own.resident - self._resident_at_blocks) > 2 * MIB:
            self._blocks, self._resident_at_blocks = sys.getallocatedblocks(), own.resident
        in_use, exact = self._host_in_use(own.resident, insist)
        workers = self._workers.estimate() if self._limits.memory_limit else 0
        gauges = self._limits.read(own, workers)
        for gauge in gauges:
            if not gauge.is_general:
                self._workers.note_shared(gauge.limit.used)
        if self._our_peaks:
            gauges = [
                replace(g, peak=self._our_peaks.get((g.name, g.peak), g.peak)) for g in gauges
            ]
        memory = {HOST: Memory(in_use - self._ours, own.resident, own.peak, tightest(gauges))}
        devices = device_counters(self._unreadable)
        lost = {name: why for name, why in self._unreadable.items() if name not in self._heard_of}
        if lost and self.on_unreadable:
            self._heard_of.update(lost)
            self.on_unreadable(lost)
        cards = {}
        for name, (card, limits) in self._cards.read(devices, thorough=thorough).items():
            in_use, peak = devices[name].in_use, devices[name].peak
            memory[name] = Memory(in_use, in_use + card.idle, peak, tightest(limits))
            cards[name] = card
            gauges += limits
        pinned = sum(runtime.pinned_memory().cached for runtime in runtimes.loaded())
        return Reading(
            clocks.time(),
            memory,
            exact,
            estimated=self._blocks * _PYTHON_BLOCK,
            shared=own.shared,
            ours=self._our_pages,
            gauges=tuple(gauges),
            slack={HOST: self._malloc.free + pinned} | {n: card.split for n, card in cards.items()},
            pinned_cache=pinned,
            cards=cards,
        )

    @property
    def is_heap_quick(self) -> bool:
        """Whether malloc's counters can be polled."""
        return self._heap_cost < _QUICK_HEAP_READ

    @contextmanager
    def discounting(self) -> Iterator[None]:
        """Leave out what a heap walk keeps, its peak, and the pages that forked workers copy."""
        before = self.read(thorough=True, insist=True)
        with self.discounting_copies():
            yield
        after = self.read(thorough=True, insist=True)
        peaks = {gauge.name: gauge.peak for gauge in before.gauges}
        self._our_peaks |= {(g.name, g.peak): peaks.get(g.name, g.peak) for g in after.gauges}
        self._our_pages += max(0, after.charged(HOST) - before.charged(HOST))
        if before.exact and after.exact:
            self._ours += max(0, after.memory[HOST].in_use - before.memory[HOST].in_use)

    def discounting_copies(self) -> AbstractContextManager[None]:
        """For a look at every object, which writes to each one's page."""
        return self._workers.discounting_copies()

    def _host_in_use(self, resident: int, insist: bool) -> tuple[int, bool]:
        if not heap_is_counted():
            self.remarks.add(_HEAP_UNCOUNTED)
            return resident, False
        # Reading walks malloc's free lists while it holds their locks, so a long read backs off.
        exact = clocks.monotonic() >= self._next_heap_read or (insist and self._heap_cost < _STALL)
        if exact:
            started = clocks.thread_time()
            self._heap, self._resident_then = self._malloc.in_use(), resident
            before, self._last_heap_cost = self._last_heap_cost, clocks.thread_time() - started
            # One slow read may be chance, and resident memory is a poor stand-in.
            self._heap_cost, self._next_heap_read = min(before, self._last_heap_cost), 0.0
            if self._heap_cost > _SLOW_HEAP_READ:
                self._next_heap_read = (
                    clocks.monotonic() + self._heap_cost * _PATIENCE_WITH_SLOW_HEAP
                )
        return self._heap + resident - self._resident_then + self._blocks * _PYTHON_BLOCK, exact

    def read_workers(self) -> int | None:
        private, abandoned = self._workers.read(), self._workers.abandoned()
        if private is None:
            return abandoned or None
        return private - self._workers.our_share + abandoned

    @property
    def by_worker(self) -> dict[int, int]:
        """Private bytes by pid, as of ``read_workers``."""
        return self._workers.private

    def read_abandoned(self) -> int:
        """The part of ``read_workers`` that ended workers have left in shared memory."""
        return self._workers.abandoned()

    def discount_worker(self, pid: int, size: int) -> None:
        """Leave out what memguard itself has taken in a worker, for as long as that one lives."""
        self._workers.ours[pid] = size
