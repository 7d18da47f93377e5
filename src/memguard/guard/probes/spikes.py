"""Looking for an odd last batch that needs far more memory than the others.

Polling a batch costs a tenth of its time, so the others are polled only once a last one was hungry.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from memguard.analysis import thresholds
from memguard.analysis.thresholds import Rules
from memguard.analysis.waste import is_odd, stands_out
from memguard.guard.budget import Budget
from memguard.guard.fit import Fit
from memguard.guard.position import Batches
from memguard.guard.probes.base import Probe
from memguard.measure.batches import shapes_in
from memguard.measure.counters.peaks import PeakWatch
from memguard.measure.counters.reader import Counters, device_counters
from memguard.records import Phase
from memguard.records.observations import Batch, BatchPair, Clues, Shapes

_ByDevice = dict[str, Batch]


@dataclass
class _Survey:
    """Of one phase."""

    passes: int = 0  # whose last batch was polled
    calm: int = 0  # ... and was no spike
    shapes: Shapes = ()  # of the latest usual batch
    usual: _ByDevice = field(default_factory=dict)  # the hungriest
    last: _ByDevice = field(default_factory=dict)
    hungry: _ByDevice = field(default_factory=dict)  # the last of the pass before, if it was
    was_warm_up: bool = False  # that pass was a fit's first

    @property
    def is_over(self) -> bool:
        return self.calm >= thresholds.SUSPICION or self.passes > thresholds.TRUST


class Spikes(Probe):
    part = "measuring single batches"

    def __init__(self, clues: Clues, counters: Counters, budget: Budget, rules: Rules) -> None:
        self._clues, self._counters, self._budget, self._rules = clues, counters, budget, rules
        self._surveys: dict[Phase, _Survey] = defaultdict(_Survey)
        self._watch: tuple[PeakWatch, _ByDevice] | None = None  # and where its result goes

    @property
    def is_busy(self) -> bool:
        return any(survey.passes and not survey.is_over for survey in self._surveys.values())

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        length, hook = batches.length or 0, fit.batches_per_hook
        survey = self._surveys[batches.phase]
        if survey.is_over or length <= max(hook, batches.index):
            return None
        width = thresholds.WATCHED_BATCHES if self._unmatched(survey) else 1
        return max(0, length - (width + 1) * hook)

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        survey, shapes = self._surveys[batches.phase], () if batch is None else shapes_in(batch)
        # A device tries its kernels out once, so there the first pass is the one that tells.
        is_only_chance = batches.passes == 1 and bool(device_counters())
        if batches.index + fit.batches_per_hook < (batches.length or 0):
            survey.shapes = shapes
            if is_only_chance or self._unmatched(survey):
                self._poll(shapes, survey.usual)
        elif shapes and shapes == survey.shapes:
            survey.calm += 1
        elif shapes or is_only_chance or batches.passes > 1:  # or it may be tracing, for seconds
            self._poll(shapes, survey.last)

    def end_batch(self) -> None:
        if self._watch is not None:
            (watch, results), self._watch = self._watch, None
            for device, batch in watch.stop().items():
                results[device] = max(batch, results.get(device, batch), key=lambda b: b.rise)
            self._budget.spend(watch.seconds)

    def end_pass(self, batches: Batches) -> None:
        survey, is_first = self._surveys[batches.phase], batches.passes == 1
        last, survey.last = survey.last, {}
        for device in last.keys() & survey.usual.keys():
            usual, before = survey.usual[device], survey.hungry.get(device)
            again = bool(before and not survey.was_warm_up and self._is_spike(usual, before))
            pair = BatchPair(batches.phase, device, usual, last[device], is_first, again)
            self._clues.batches.append(pair)
        if is_first:
            survey.usual.clear()  # these may have traced or compiled, which no later batch does
        if last:
            survey.passes, survey.hungry, survey.was_warm_up = survey.passes + 1, last, is_first
            survey.calm += not self._unmatched(survey)

    def _unmatched(self, survey: _Survey) -> bool:
        """Whether the last batch of the pass before needed more than any other has so far."""
        return any(
            self._is_spike(survey.usual.get(device, Batch(0, survey.shapes)), last)
            for device, last in survey.hungry.items()
        )

    def _is_spike(self, usual: Batch, last: Batch) -> bool:
        return is_odd(usual, last) and stands_out(usual, last, self._rules)

    def _poll(self, shapes: Shapes, results: _ByDevice) -> None:
        self._watch = PeakWatch(shapes, heap=self._counters.is_heap_quick), results
