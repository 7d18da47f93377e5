"""How high memory goes during one batch."""

from __future__ import annotations

import threading

import psutil

from memguard.interpreter import clocks
from memguard.measure.counters.heap import Heap, heap_is_counted
from memguard.measure.counters.process import anonymous_rss
from memguard.measure.counters.reader import device_counters
from memguard.records import HOST
from memguard.records.observations import Batch, Shapes

_SHORTEST_PAUSE = 0.002
_LONGEST_WATCH = 60.0  # seconds; Keras never says that a fit has failed


class PeakWatch:
    """Polls from a thread until stopped.

    The allocators' own peaks belong to the user and are never reset, so they
    show a spike only the first time. They still count when they rise.
    """

    def __init__(self, shapes: Shapes, *, heap: bool) -> None:
        self._shapes = shapes
        self.seconds = 0.0  # of processor time
        self._process = psutil.Process()
        self._heap = Heap() if heap and heap_is_counted() else None
        self._peaks = {name: device.peak for name, device in device_counters().items()}
        self._start = self._levels()
        self._highest = dict(self._start)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="memguard-peak", daemon=True)
        self._thread.start()

    def stop(self) -> dict[str, Batch]:
        """By how much each device's memory rose above its level at the start."""
        self._stopped.set()
        self._thread.join()
        records = set()
        for name, device in device_counters().items():
            if device.peak > self._peaks.get(name, device.peak):
                self._highest[name] = max(device.peak, self._highest[name])
                if device.peak >= 2 * self._peaks[name]:
                    records.add(name)
        end = self._levels()
        return {
            name: Batch(
                self._highest[name] - start,
                self._shapes,
                name in records,
                max(0, end.get(name, start) - start),
            )
            for name, start in self._start.items()
        }

    def _levels(self) -> dict[str, int]:
        host = self._heap.in_use() if self._heap else anonymous_rss(self._process)
        return {HOST: host} | {name: device.in_use for name, device in device_counters().items()}

    def _poll(self) -> None:
        pause, waited = _SHORTEST_PAUSE, 0.0
        try:
            while waited < _LONGEST_WATCH and not self._stopped.wait(pause):
                started = clocks.thread_time()
                for name, level in self._levels().items():
                    self._highest[name] = max(level, self._highest.get(name, level))
                waited += pause
                # A long batch has long spikes. And a slow read holds malloc's locks, so it rests.
                pause = max(_SHORTEST_PAUSE, waited / 20, 10 * (clocks.thread_time() - started))
        except Exception:  # the same read fails, and is reported, on the training thread
            return
        finally:
            self.seconds = clocks.thread_time()
