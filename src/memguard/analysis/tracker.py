"""The life of each finding. Nothing else changes one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

from memguard import paths
from memguard.analysis import kinds, thresholds
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.thresholds import Thresholds, explains
from memguard.analysis.verdict import Verdict
from memguard.analysis.views import ends_a, position
from memguard.observations import Mark, Moment, Observation, Progress, Round
from memguard.records import FixResult, Forecast, Status


@dataclass(frozen=True)
class Entry:
    """All that is known of one cause."""

    cause: Cause
    status: Status = Status.SUSPECTED
    serial: int = field(default_factory=count().__next__)
    ignored: bool = False  # kept all the same, since it explains the counters
    forecast: Forecast | None = None
    steps_per_epoch: int | None = None  # once there has been an epoch to give the rate in
    seen: Moment = field(default_factory=Moment)  # growing, for the last time
    confirmed_in: int = 0  # the latest fit that bore it out
    sightings: frozenset[object] = frozenset()
    curve: tuple[tuple[float, int], ...] = ()
    rounds: tuple[Round, ...] = ()  # the first and the latest
    turns: int = 0  # that its fixes have had

    @property
    def is_leak(self) -> bool:
        return self.status in (Status.CONFIRMED, Status.FIXED)

    @property
    def growth_per_epoch(self) -> float:
        """What it is still expected to add."""
        steps = {"step": self.steps_per_epoch or 0, "epoch": 1, "fit": 0}[self.cause.unit]
        rate = 0.0 if self.status is Status.SETTLED else self.cause.trend.rate * steps
        return min(rate, self.cause.to_come) if self.status is Status.BOUNDED else rate

    @property
    def fixes(self) -> tuple[FixResult, ...]:
        return self.rounds[-1].results if self.rounds else ()

    @property
    def is_being_fixed(self) -> bool:
        freed = sum(fix.freed_bytes for fix in self.fixes)
        return freed > 0 and explains(freed, self.cause.trend.per_window or self.cause.retained)


class Tracker:
    def __init__(self, rules: Thresholds) -> None:
        self.leads: list[Cause] = []  # all that rose at the latest walk, if only once
        self._walked_at = -1
        self._rules = rules
        self._entries: dict[int, Entry] = {}

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def is_decided(self) -> bool:
        """Whether all that rises has had its verdict, and no fix is at work on it."""
        entries = self.entries
        return not any(e.status is Status.SUSPECTED or e.rounds for e in entries) and all(
            any(entry.cause.is_same_as(lead) for entry in entries)
            for lead in self.leads
            if lead.trend.highs[-1].at.serial == self._walked_at
        )

    def note(
        self,
        growth: list[tuple[Verdict, Status | None]],
        waste: Iterable[Cause],
        last: Observation,
        progress: Progress,
    ) -> None:
        if last.census:
            self.leads = [verdict.cause for verdict, _ in growth]
            self._walked_at = last.at.serial
        taken: set[tuple[int, str]] = set()
        for verdict, status in sorted(growth, key=lambda pair: pair[1] is None):
            cause = verdict.cause
            known = (e for e in self.entries if (e.serial, cause.unit) not in taken)
            entry = next((e for e in known if e.cause.is_same_as(cause)), None)
            if entry is None and status:
                entry = Entry(cause)
            if entry and (status or (entry.cause.grows and entry.status is not Status.SETTLED)):
                is_first = not any(serial == entry.serial for serial, _ in taken)
                taken.add((entry.serial, cause.unit))
                self._put(self._grown(entry, verdict, status, last, progress, is_first=is_first))
        for entry in self.entries:
            if not any(serial == entry.serial for serial, _ in taken):
                self._note_no_growth(entry, last)
        for cause in waste:
            self._note_waste(cause, last.at)

    def note_round(self, serial: int, latest: Round | None) -> None:
        """None for a turn at which no fix had reason to run."""
        entry = self._entries[serial]
        entry = replace(entry, turns=entry.turns + 1)
        if latest is not None:
            kept = entry.rounds[1:][-thresholds.WINDOWS_KEPT :]
            entry = replace(entry, rounds=(*entry.rounds[:1], *kept, latest))
            if entry.is_being_fixed and entry.status is not Status.BOUNDED:
                entry = replace(entry, status=self._status_under_fix(entry))
        self._put(entry)

    def _grown(
        self,
        entry: Entry,
        verdict: Verdict,
        status: Status | None,
        last: Observation,
        progress: Progress,
        *,
        is_first: bool,
    ) -> Entry:
        cause, old = verdict.cause, entry.cause
        if entry.is_being_fixed:  # the record keeps the rate from before
            return entry
        if not old.grows and old is not cause and status is not Status.CONFIRMED:
            return entry
        if cause.is_unsearched and not entry.is_leak and status is None:
            return entry if old.searched else replace(entry, cause=cause)
        if _describes_better(cause, entry) and not (cause.is_unsearched and old.searched):
            has_epochs = last.at.epoch > cause.trend.start.epoch and not last.at.validating
            entry = replace(
                entry,
                cause=cause,
                forecast=verdict.forecast,
                ignored=self._is_ignored(cause),
                steps_per_epoch=progress.steps_per_epoch if has_epochs else None,
            )
        elif cause.pointer:  # it may come after the search that the entry's cause rests on
            entry = replace(entry, cause=replace(old, pointer=cause.pointer, usage=cause.usage))
        if is_first:
            curve = (*entry.curve[-thresholds.WALKS_KEPT :], (last.reading.time, cause.retained))
            entry = replace(entry, curve=curve)
        if status is Status.CONFIRMED:
            entry = replace(entry, status=status, confirmed_in=last.at.fit)
        elif status and not entry.is_leak and (is_first or status is Status.BOUNDED):
            bound = cause.bound or (None if is_first else entry.cause.bound)
            entry = replace(entry, status=status, cause=replace(entry.cause, bound=bound))
        seen = max(entry.seen, cause.trend.highs[-1].at, key=lambda at: at.serial)
        return replace(entry, seen=seen)

    def _note_no_growth(self, entry: Entry, last: Observation) -> None:
        cause, now = entry.cause, last.at
        has_looked = bool(last.census) or (cause.source is Source.SLACK and now.is_boundary)
        if cause.source is Source.WORKERS:
            has_looked = last.reading.workers is not None or Mark.FIT in now.marks
        if not (cause.grows and has_looked) or entry.is_being_fixed:
            return
        is_comparable = ends_a(cause.unit, now)
        if entry.is_leak:
            calm = position(cause.unit, now) - position(cause.unit, entry.seen)
            if is_comparable and calm >= thresholds.WINDOWS_TO_SETTLE * cause.trend.span:
                self._put(replace(entry, status=Status.SETTLED))
        elif is_comparable and entry.status is not Status.SETTLED:
            held = last.census.size_at(cause.routes) if last.census else 0
            # One that still has its memory is worth a note. Any other was warm-up.
            if entry.confirmed_in or (held and explains(held, cause.retained)):
                self._put(replace(entry, status=Status.SETTLED))
            else:
                del self._entries[entry.serial]

    def _note_waste(self, cause: Cause, now: Moment) -> None:
        entry = next((e for e in self.entries if e.cause.is_same_as(cause)), None) or Entry(cause)
        if entry.cause.grows and entry.is_leak:
            return
        if entry.is_leak:
            larger = max(cause, entry.cause, key=lambda each: each.retained)
            self._put(replace(entry, cause=larger, confirmed_in=now.fit))
            return
        sightings, status = entry.sightings, Status.BOUNDED
        if not cause.bound:
            # Two looks at the end of one epoch are one sighting.
            is_ending = (Mark.PASS | Mark.EPOCH) & now.marks
            sightings |= {("epoch", now.epoch) if is_ending else now.serial}
            is_sure = len(sightings) >= cause.sightings_needed
            status = Status.CONFIRMED if is_sure else Status.SUSPECTED
        confirmed_in = now.fit if status is Status.CONFIRMED else 0
        entry = replace(entry, cause=cause, ignored=self._is_ignored(cause), forecast=None)
        self._put(replace(entry, status=status, sightings=sightings, confirmed_in=confirmed_in))

    def _status_under_fix(self, entry: Entry) -> Status:
        """Fixed means that the whole process is flat, but for what other findings add."""
        cause, levels = entry.cause, [(entry.rounds[0].at, float(entry.rounds[0].after))]
        for before, this in pairwise(entry.rounds):
            if ends_a(cause.unit, this.at):
                # What comes back whole between two rounds has not left.
                window = cause.trend.per_window or cause.retained
                pile = max(window, cause.growth_between(before.at, this.at))
                left = max(this.after, this.before - thresholds.PILE_SPREAD * pile)
                levels.append((this.at, left))
        (then, first), (now, last) = levels[-self._rules.patience - 1 :][0], levels[-1]
        others = sum(
            other.cause.growth_between(then, now)
            for other in self.entries
            if other.serial != entry.serial
            and other.cause.grows
            and other.cause.source is not Source.SLACK
            and other.status not in (Status.FIXED, Status.SETTLED)
        )
        unfixed = cause.growth_between(then, now)
        residue = thresholds.FIX_RESIDUE * unfixed
        allocated = {each.at: each.allocated for each in entry.rounds}
        if allocated[now] - allocated[then] - others <= residue and cause.source is Source.HOLDER:
            residue = max(residue, self._rules.resident_floor)  # the rest may be creep
        if last - first - others <= residue:
            return Status.FIXED if len(levels) > thresholds.ROUNDS_TO_PROVE else entry.status
        has_lapsed = unfixed >= thresholds.WINDOWS_TO_LAPSE * cause.trend.per_window
        return Status.CONFIRMED if has_lapsed and entry.is_leak else entry.status

    def _put(self, entry: Entry) -> None:
        self._entries[entry.serial] = entry
        if len(self._entries) > thresholds.MOST_FINDINGS:
            least = min(self.entries[:-1], key=lambda e: (e.is_leak, e.cause.retained))
            del self._entries[least.serial]

    def _is_ignored(self, cause: Cause) -> bool:
        patterns, routes = self._rules.ignore, cause.routes
        if kinds.of(cause).KIND in patterns or cause.is_covered_by(patterns):
            return True
        return bool(routes) and all(paths.covers_routes(patterns, [each]) for each in routes)


def _describes_better(cause: Cause, entry: Entry) -> bool:
    """Like moments give the truer rate, and of those the view with more rises."""
    old = entry.cause
    if cause.unit == old.unit or not old.grows or entry.status is Status.SETTLED:
        return True
    return (cause.unit != "step", cause.trend.windows) > (old.unit != "step", old.trend.windows)
