"""Comparing the last batch of a pass with those just before it, in a run's first few passes."""

from __future__ import annotations

from collections import Counter, defaultdict

from memguard.analysis import thresholds
from memguard.guard.fit import Fit
from memguard.guard.pacing.batches import Batches
from memguard.guard.pacing.budget import Budget
from memguard.guard.probes.base import Probe
from memguard.guard.state.series import SeriesStore
from memguard.measure.counters.peaks import PeakWatch
from memguard.measure.counters.reader import Counters
from memguard.observations import Batch, BatchPair
from memguard.records import Phase
from memguard.units import MIB


class Spikes(Probe):
    part = "the batch survey"

    def __init__(self, series: SeriesStore, counters: Counters, budget: Budget) -> None:
        self._series, self._counters, self._budget = series, counters, budget
        self._passes: Counter[Phase] = Counter()
        self._widths: dict[Phase, int] = defaultdict(lambda: thresholds.USUAL_BATCHES)
        self._watch: tuple[PeakWatch, dict[str, Batch]] | None = None  # and where its result goes
        self._usual: dict[Phase, dict[str, Batch]] = defaultdict(dict)
        self._last: dict[Phase, dict[str, Batch]] = defaultdict(dict)

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        length, hook = batches.length or 0, fit.batches_per_hook
        if self._passes[batches.phase] >= thresholds.SURVEYED_PASSES:
            return None
        is_under_way = length > max(hook, batches.index)
        return max(0, length - (self._widths[batches.phase] + 1) * hook) if is_under_way else None

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        is_last = batches.index + fit.batches_per_hook >= (batches.length or 0)
        results = (self._last if is_last else self._usual)[batches.phase]
        self._watch = PeakWatch(batch, heap=self._counters.is_heap_quick), results

    def end_batch(self) -> None:
        if self._watch is not None:
            (watch, results), self._watch = self._watch, None
            for device, batch in watch.stop().items():
                results[device] = max(batch, results.get(device, batch), key=lambda b: b.rise)
            self._budget.seconds += watch.seconds

    def end_pass(self, batches: Batches) -> None:
        phase, is_first = batches.phase, batches.passes == 1
        last, usual = self._last.pop(phase, {}), self._usual[phase]
        self._passes[phase] += bool(last)
        for device in last.keys() & usual.keys():
            self._series.pairs.append(
                BatchPair(phase, device, usual[device], last[device], is_first)
            )
            if last[device].rise > thresholds.SPIKE_SHARPNESS * max(MIB, usual[device].rise):
                self._widths[phase] = thresholds.WIDE_SURVEY
        if is_first:
            usual.clear()  # these may have traced or compiled, which no later batch does
