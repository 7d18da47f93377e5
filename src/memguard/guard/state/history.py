"""All that is remembered across the fits started from one call site."""

from __future__ import annotations

import sys
import weakref
from collections import Counter, deque
from contextlib import suppress

from memguard.analysis import overview
from memguard.analysis.thresholds import Thresholds
from memguard.analysis.tracker import Tracker
from memguard.config import Config
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit
from memguard.guard.pacing.budget import Budget
from memguard.guard.probes.layers import LayerInspection
from memguard.guard.probes.phases import PhaseProbe
from memguard.guard.probes.spikes import SpikeSurvey
from memguard.guard.state.run_log import RunLog, is_half_full
from memguard.guard.state.timeline import Timeline
from memguard.measure.counters.heap import heap_is_counted
from memguard.measure.counters.reader import Counters
from memguard.measure.user_code import adopt
from memguard.measure.walk.frame_locals import locals_readable
from memguard.measure.walk.garbage import InheritedGarbage
from memguard.measure.walk.heap_search import HeapSearch
from memguard.observations import Census, Reading
from memguard.records import HOST, Kind, Outcome, Phase, Sample, Status, Summary
from memguard.units import MIB

_MOST_MODELS = 64
_MOST_REMARKS = 16
_READINGS_PER_WINDOW = 8


class History:
    """It holds plain records and weak references only, and all of it is bounded."""

    def __init__(self, config: Config, fit: Fit) -> None:
        self.config = config
        self.rank, self.ranks = fit.rank, fit.ranks
        self.rules = Thresholds(config.patience, config.min_growth, config.ignore)
        self.tracker = Tracker(self.rules)
        self.faults = Faults()
        self.budget = Budget(config.overhead)
        self.counters = Counters(None if config.memory_limit == "auto" else config.memory_limit)
        self.run_log = RunLog(config, fit)
        self.fit_ends = Timeline("fit", config.patience)
        self.probe = PhaseProbe()
        self.inspection = LayerInspection()
        self.surveys = {phase: SpikeSurvey(phase) for phase in (Phase.TRAIN, Phase.VALIDATION)}

        self.owner: object = None  # the token of the monitor whose events count
        self.fits = self.epochs = self.passes = 0
        self.most_windows = 0  # in any one series
        self.phase = Phase.BETWEEN_FITS
        self.outcome = Outcome.RUNNING
        self.reading = self.counters.read(thorough=True)
        self.by_phase: Counter[Phase] = Counter()
        self.walk: tuple[Census, Reading] | None = None  # the latest
        self.late_census: Census | None = None  # from near the end of the latest training pass
        self.heap_search: tuple[object, HeapSearch] = None, HeapSearch()  # with its reason
        self.closed_with: object = None  # the verdict that the last closing line gave
        self.inherited_garbage = InheritedGarbage()
        with self.faults.contain("the walk"):
            self.inherited_garbage.measure()
        self._passes_before_fit = 0
        self._lowest_in_use = self.reading.in_use
        self._least_walked = sys.maxsize
        self._largest: tuple[tuple[str, int], ...] | None = None
        self._remarks = deque(_what_is_lost(), maxlen=_MOST_REMARKS)
        self._models: deque[weakref.ref[object]] = deque(maxlen=_MOST_MODELS)

    def begin_fit(self, model: object) -> object:
        """Returns the new owner's token. Of two guards in one fit, the later does the work."""
        if self.owner is None or self.passes != self._passes_before_fit:
            self.fits += 1
        self.stop_watching_batches()
        self.owner, self._passes_before_fit = object(), self.passes
        self.phase, self.outcome = Phase.BETWEEN_FITS, Outcome.RUNNING
        adopt(type(model))
        with suppress(TypeError):  # a plain dict of parameters
            if not any(known() is model for known in self._models):
                self._models.append(weakref.ref(model))
        return self.owner

    def end_fit(self, outcome: Outcome) -> None:
        self.stop_watching_batches()
        self.outcome, self.owner = outcome, None
        self.flush()
        with self.faults.contain("writing the log"):
            self.run_log.close(self.summary)

    def abandon(self, error: Exception) -> None:
        """Leave the rest of this fit unwatched."""
        self.faults.note("watching", error)
        with self.faults.contain("watching"):
            self.end_fit(Outcome.FINISHED)
        self.owner = None

    def stop_watching_batches(self) -> None:
        self.inspection.stop_recording()
        with self.faults.contain("the batch survey"):
            self.budget.seconds += sum(survey.stop() for survey in self.surveys.values())

    def take_reading(self, phase: Phase | None, *, thorough: bool = False) -> None:
        """Read the counters, and put the change since the last reading down to ``phase``."""
        before, workers = self.reading, thorough and self._wants_workers()
        with self.budget.doing("workers" if workers else "counters", free=False):
            self.reading = self.counters.read(
                thorough=thorough, insist=self._needs_exact_counts(), workers=workers
            )
        self._lowest_in_use = min(self._lowest_in_use, self.reading.in_use)
        if phase is not None:
            self.by_phase[phase] += self.reading.in_use - before.in_use

    def record(self, phase: Phase, epoch: int, step: int) -> None:
        reading = self.reading
        self.run_log.add(
            Sample(
                reading.time,
                phase,
                reading.memory,
                self.fits - 1,
                epoch,
                step,
                reading.workers,
                self.rank,
            )
        )

    def note_walk(self, census: Census) -> None:
        self.walk = census, self.reading
        self._largest = None
        for skipped in census.skipped:
            self.remark(skipped)
        self._least_walked = min(self._least_walked, sum(census.totals.values()))

    @property
    def gain(self) -> int:
        """How far memory in use is above its lowest."""
        return self.reading.in_use - self._lowest_in_use

    def unowned_gain(self) -> int:
        held = sum(self.walk[0].totals.values()) - self._least_walked if self.walk else 0
        return self.gain - held

    def remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.append(text)

    def metrics(self) -> dict[str, float]:
        """The same keys in every epoch, since some loggers fix their columns at the first."""
        host = self.reading.memory[HOST]
        leaks = [entry for entry in self.tracker.entries if entry.status is Status.CONFIRMED]
        return {
            "memguard/host_in_use_mib": host.in_use / MIB,
            "memguard/host_resident_mib": host.resident / MIB,
            "memguard/device_in_use_mib": (self.reading.in_use - host.in_use) / MIB,
            "memguard/leaks": float(len(leaks)),
            "memguard/leaked_mib": sum(entry.cause.retained for entry in leaks) / MIB,
        }

    def living_models(self) -> list[int]:
        return [id(model) for known in self._models if (model := known()) is not None]

    def summary(self) -> Summary:
        if self._largest is None:
            self._largest = overview.largest_holders(self.walk[0]) if self.walk else ()
        return Summary(
            rank=self.rank,
            outcome=self.outcome,
            phase=self.phase,
            fits=self.fits,
            epochs=self.epochs,
            too_short=self.most_windows <= self.rules.patience,
            findings=tuple(entry.finding(self.rank) for entry in self.tracker.entries),
            breakdown=overview.breakdown(*self.walk) if self.walk else {},
            largest=self._largest,
            remarks=(*self._remarks, *sorted(self.counters.remarks), *self.faults.failed.values()),
            overhead_seconds=self.budget.seconds,
        )

    def flush(self) -> None:
        eventful = self.outcome is Outcome.OUT_OF_MEMORY or bool(self.tracker.entries)
        with self.faults.contain("writing the log"):
            self.run_log.flush(self.summary, eventful=eventful or is_half_full(self.reading))

    def _needs_exact_counts(self) -> bool:
        """A fixed number of readings at the start, and for each change of mind about a finding."""
        if not self.counters.is_backing_off:
            return False
        occasion = tuple((entry.serial, entry.status) for entry in self.tracker.entries)
        return self.budget.allows(
            ("exact", occasion), _READINGS_PER_WINDOW * (self.rules.patience + 2)
        )

    def _wants_workers(self) -> bool:
        """Reading a process's private memory takes ten milliseconds or more."""
        suspected = any(
            e.kind is Kind.WORKER_GROWTH and e.status is Status.SUSPECTED
            for e in self.tracker.entries
        )
        return (
            suspected
            or self.budget.allows("workers", self.rules.patience + 2)
            or self.budget.affords("workers", busy=False)
        )


def _what_is_lost() -> list[str]:
    remarks = []
    if not heap_is_counted():
        remarks.append(
            "malloc's counters do not work with this allocator, so resident memory stands in: "
            "holders are still named, but small native leaks and fragmentation go unseen"
        )
    if not locals_readable():
        remarks.append("local variables cannot be read on this interpreter, so none is named")
    return remarks
