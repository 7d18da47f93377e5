"""Comparing the last batch of a pass with those just before it, in a run's first few passes."""

from __future__ import annotations

from memguard.measure.counters.peaks import PeakWatch
from memguard.observations import Batch, BatchPair
from memguard.records import Phase

_PASSES = 4
_USUAL_BATCHES = 2  # the nearest ones, in case the data is sorted by length


class SpikeSurvey:
    """The survey of one phase."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._passes = 0
        self._watch: PeakWatch | None = None
        self._watching_last = False
        self._usual: dict[str, Batch] = {}
        self._last: dict[str, Batch] = {}

    def first_batch(self, length: int | None, batches_per_hook: int) -> int | None:
        """The index from which batches of this pass are watched."""
        if length is None or length <= batches_per_hook or self._passes >= _PASSES:
            return None
        return max(0, length - (_USUAL_BATCHES + 1) * batches_per_hook)

    def start(self, batch: object, *, last: bool, heap: bool) -> None:
        self._watch, self._watching_last = PeakWatch(batch, heap=heap), last

    def stop(self) -> float:
        """End the watch, if there is one. Returns the time that its thread took."""
        if self._watch is None:
            return 0.0
        watch, self._watch = self._watch, None
        batches = watch.stop()
        if self._watching_last:
            self._last = batches
        else:
            for device, batch in batches.items():
                self._usual[device] = max(
                    batch, self._usual.get(device, batch), key=lambda b: b.rise
                )
        return watch.seconds

    def end_pass(self, *, first_of_fit: bool) -> list[BatchPair]:
        last, self._last = self._last, {}
        self._passes += bool(last)
        pairs = [
            BatchPair(self._phase, device, self._usual[device], last[device], first_of_fit)
            for device in last.keys() & self._usual.keys()
        ]
        if first_of_fit:
            self._usual = {}  # these may have traced or compiled, which no later batch does
        return pairs
