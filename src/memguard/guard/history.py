"""All that is remembered across the fits started from one call site, each part with one owner."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from memguard.analysis.death.rows import suspects_in
from memguard.analysis.entry import Entry
from memguard.analysis.findings import finding_of
from memguard.analysis.thresholds import KEPT, Rules
from memguard.analysis.timeline import Timeline
from memguard.analysis.tracker import Tracker
from memguard.config import Config
from memguard.guard.budget import Budget
from memguard.guard.faults import Faults, warn
from memguard.guard.fit import Fit
from memguard.guard.probes import standard_probes
from memguard.guard.probes.base import Probe
from memguard.guard.probes.limits import Limits
from memguard.guard.readings import Readings
from memguard.guard.routes import Routes
from memguard.imports import take_compiling_seconds
from memguard.measure import batches
from memguard.measure.counters import reserve
from memguard.measure.counters.reader import Counters
from memguard.measure.scene.examine import examine
from memguard.measure.scene.stack import Call
from memguard.measure.walk.frame_locals import locals_readable
from memguard.measure.walk.resolve import resolving
from memguard.records import Death, Finding, Gain, Outcome, Peak, Phase, Status, Summary
from memguard.records.observations import Clues
from memguard.records.paths import Route
from memguard.records.scene import Scene
from memguard.reporting.limits import peak_follows_batches
from memguard.reporting.log.run_log import RunLog
from memguard.reporting.metrics import metrics_of
from memguard.reporting.overview import Overviews

_Phased = TypeVar("_Phased", Finding, Peak, Death)


@dataclass
class Told:
    """What the user has heard, or is about to."""

    warned_of: set[int] = field(default_factory=set)  # entries, until their status changes
    limits: set[str] = field(default_factory=set)  # devices
    offers: dict[int, dict[str, str]] = field(default_factory=dict)  # by entry and fix: its hint
    has_warned: bool = False
    closed_with: object = None  # the verdict that the last closing line gave


class History:
    """It holds plain records and weak references only, and all of it is bounded."""

    _alive: ClassVar[weakref.WeakValueDictionary[int, History]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        config: Config,
        fit: Fit,
        counters: Counters | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.config = config
        self.rank, self.ranks = fit.rank, fit.ranks
        self.rules = Rules(config.patience, config.min_growth, config.ignore)
        self.faults = Faults()
        self.budget = budget or _budget_of_this_process(config.overhead)
        limit = None if config.memory_limit == "auto" else config.memory_limit
        self.readings = Readings(counters or Counters(limit))
        self.timeline = Timeline(config.patience)
        self.clues = Clues()
        counters = self.readings.counters
        self.limits = Limits(self.clues, counters, self.budget)
        parts = self.timeline, self.clues, counters, self.budget, self.remark
        self.probes = [*standard_probes(config, self.rules, *parts), self.limits]
        self.routes = Routes(self.clues.phases)
        self.gains: tuple[Gain, ...] = ()
        self.tracker = Tracker(self.rules)
        self.told = Told()
        self.run_log = RunLog(config, fit.rank, fit.ranks)
        self.owner: object = None  # the monitor whose events count
        self.outcome = Outcome.RUNNING
        self.epochs = self.fits = 0  # that have ended, and that have begun
        self.resumed_at: float | None = None
        self.seconds = 0.0  # that were watched outside any fit
        self.death: Death | None = None
        self.if_killed: Death | None = None
        self._is_outside, self._tasks = fit.is_outside, fit.tasks
        self._peak_remarks: tuple[str, ...] = ()
        self._remarks: deque[str] = deque(maxlen=KEPT)
        self._overviews = Overviews()
        counters.on_unreadable = self._miss_devices
        if not locals_readable():
            self.remark("local variables cannot be read on this interpreter, so none is named")
        reserve.set_aside(self.readings.latest.headroom)
        History._alive[id(self)] = self

    @classmethod
    def alive(cls) -> list[History]:
        """Of this process. Any thread may ask."""
        return [history for each in cls._alive.valuerefs() if (history := each())]

    @property
    def workers_size(self) -> int:
        return sum(worker.bytes for worker in self.clues.workers)

    @property
    def is_too_short(self) -> bool:
        """To tell growth from warm-up."""
        rounds = max(self.epochs, self.fits, self.timeline.now.boundaries)
        return (self.seconds if self._is_outside else rounds) <= self.rules.patience

    def begin_fit(self) -> object:
        """Returns the token of its owner."""
        self.owner, self.outcome, self.fits = object(), Outcome.RUNNING, self.timeline.now.fit + 1
        self.readings.phase = Phase.BETWEEN_FITS
        self.tell_probes(lambda probe: probe.end_batch())
        return self.owner

    def end_fit(self, outcome: Outcome) -> None:
        self._note_peaks_of_batches()
        self.outcome, self.owner = outcome, None
        self.tell_probes(lambda probe: probe.end_fit())
        self.flush()
        with self.faults.contain("writing the log"):
            self.run_log.close(self.summary)

    def count_at(self, routes: Sequence[Route], fit: Fit) -> list[int]:
        with resolving(fit.subject(), fit.thread) as resolver:
            return list(map(resolver.level, routes))

    def examine(self, fit: Fit, find_calls: Callable[[], Sequence[Call]]) -> Scene:
        return examine(fit.subject(), fit.thread, find_calls, suspects_in)

    def remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.append(text)

    def doubt(self, words: str) -> None:
        """Something went unwatched, so the run gets no all-clear."""
        self.remark(words)
        self.told.has_warned = True

    def _note_peaks_of_batches(self) -> None:
        """Growth raises the peak in every batch, whatever its shape."""
        grows = self.gains or any(entry.is_leak for entry in self.tracker.entries)
        raisers = {} if grows or self._is_outside else batches.OF_THIS_PROCESS.raisers
        self._peak_remarks = tuple(
            peak_follows_batches(shape, device, self.readings.latest)
            for device, (shape, rise) in raisers.items()
            if rise >= self.rules.substantial
        )

    def _miss_devices(self, reasons: dict[str, str]) -> None:
        names, why = ", ".join(reasons), ", ".join(sorted(set(reasons.values())))
        self.doubt(words := f"the memory of {names} cannot be read ({why}), so it is not watched")
        warn(f"memguard: {words}")

    def tell_probes(self, tell: Callable[[Probe], None]) -> None:
        for probe in self.probes:
            try:  # not ``contain``, which would cost more than most probes do here
                tell(probe)
            except Exception as error:
                self.faults.note(probe.part, error)

    @property
    def entries(self) -> list[Entry]:
        """Those that the user has not asked to ignore."""
        return [entry for entry in self.tracker.entries if not entry.ignored]

    def finding(self, entry: Entry) -> Finding:
        tried = {result.name for result in entry.fixes}
        offers = {} if entry.is_being_fixed else self.told.offers.get(entry.serial, {})
        hints = tuple(offers[fix] for fix in offers if fix not in tried)
        return self.with_task(finding_of(entry, self.rank, hints))

    def with_task(self, record: _Phased) -> _Phased:
        task = self._tasks.get(record.phase)
        return replace(record, task=task) if task else record

    def metrics(self) -> dict[str, float]:
        leaks = [e.cause.retained for e in self.entries if e.status is Status.CONFIRMED]
        return metrics_of(self.readings.latest, leaks)

    def summary(self) -> Summary:
        now, faults = self.timeline.now, self.faults.failed
        self._overviews.update(self.timeline.latest_walk, self.workers_size)
        # What a finished program held last says little, since its functions have returned.
        is_over = self._is_outside and self.outcome is Outcome.FINISHED
        overview = self._overviews.fullest if is_over else self._overviews.latest
        remarks = (*self._remarks, *self._peak_remarks, *sorted(self.readings.counters.remarks))
        return Summary(
            rank=self.rank,
            outcome=self.outcome,
            phase=self.readings.phase,
            fits=self.fits,
            epochs=self.epochs,
            too_short=self.is_too_short,
            findings=tuple(map(self.finding, self.entries)),
            breakdown=overview.breakdown,
            remarks=(*remarks, *faults.values()),
            overhead_seconds=self.budget.seconds,
            warned=self.told.has_warned or self.faults.is_blinded or bool(self.resumed_at),
            resumed_at=self.resumed_at,
            watched=now.epoch > 0 or self.fits > 1 or self._is_outside,
            holders=overview.holders,
            peaks=tuple(map(self.with_task, self.readings.peaks.peaks(between_fits=self.fits > 1))),
            gains=self.gains,
            ranks=self.ranks,
            seconds=round(self.seconds, 1) if self._is_outside else None,
            walked_at=overview.time,
            workers=self.clues.workers,
            neighbours=overview.neighbours,
            death=self.death,
            if_killed=self.if_killed,
            task=self._tasks.get(self.readings.phase, ""),
        )

    def flush(self) -> None:
        for observation in self.timeline.observations[-1:]:
            self.readings.peaks.note_batches(observation.batches)
        is_open = any(entry.status is not Status.BOUNDED for entry in self.entries)
        eventful = is_open or bool(self.gains) or bool(self.death or self.if_killed)
        with self.faults.contain("writing the log"):
            self.run_log.flush(self.summary, self.readings.latest, eventful=eventful)


def _budget_of_this_process(overhead: float) -> Budget:
    budget = Budget(overhead)
    budget.owe(take_compiling_seconds())
    return budget
