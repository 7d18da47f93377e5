"""The life of each finding: suspected, confirmed, and then fixed or settled."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from memguard import paths
from memguard.analysis import kinds, verdict
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.forecast import forecast
from memguard.analysis.thresholds import SUSPICION, Thresholds
from memguard.observations import Progress, Series
from memguard.records import Finding, FixResult, Forecast, Kind, Status

_MOST_ENTRIES = 64
_WINDOWS_TO_PROVE_A_FIX = 2
_WINDOWS_TO_SETTLE = 3
_ROUNDS_TO_LAPSE = 3


@dataclass(eq=False)
class Entry:
    """All that is known of one cause."""

    cause: Cause
    status: Status = Status.SUSPECTED
    serial: int = field(default_factory=count().__next__)  # unlike an id, never used again
    ignored: bool = False  # kept all the same, since it explains the counters
    forecast: Forecast | None = None
    confirmations: int = 0
    warned: bool = False
    location: str | None = None
    function: str | None = None
    fixes: dict[str, FixResult] = field(default_factory=dict)
    turns_declined: Counter[str] = field(default_factory=Counter)  # by fix
    in_use_at_fix: int = 0
    fruitless_rounds: int = 0  # of fixing, in a row
    windows_since_fix: int = 0  # in a row, with the fix applied in each
    sightings: set[int] = field(default_factory=set)
    curve: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=48))

    @property
    def kind(self) -> Kind:
        return kinds.of(self.cause).KIND

    @property
    def is_leak(self) -> bool:
        return self.status in (Status.CONFIRMED, Status.FIXED)

    @property
    def freed_bytes(self) -> int:
        return sum(fix.freed_bytes for fix in self.fixes.values())

    @property
    def is_being_fixed(self) -> bool:
        enough = (self.cause.trend.per_window or self.cause.retained) / 3
        has_lapsed = self.fruitless_rounds >= _ROUNDS_TO_LAPSE * self.cause.trend.period
        return not has_lapsed and self.freed_bytes > enough

    def finding(self, rank: int = 0) -> Finding:
        cause, kind = self.cause, kinds.of(self.cause)
        untried = (hint for fix, hint in kind.hints(cause).items() if fix not in self.fixes)
        return Finding(
            kind=kind.KIND,
            status=self.status,
            phase=kinds.phase_of(cause),
            holder=cause.holder,
            location=self.location,
            device=cause.device,
            rank=rank,
            retained_bytes=cause.retained,
            growth_bytes=round(cause.trend.rate),
            growth_per=cause.unit,
            help=kind.remedy(cause),
            fixes=tuple(self.fixes.values()),
            function=self.function,
            evidence=kind.evidence(cause),
            fix_hints=() if self.is_being_fixed else tuple(untried),
            forecast=self.forecast,
            curve=tuple(self.curve),
        )


class Tracker:
    """Matches each window's causes to the entries so far.

    Its methods return the news: entries whose status changed, or that were confirmed again.
    """

    def __init__(self, rules: Thresholds) -> None:
        self.rules = rules
        self._entries: list[Entry] = []

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self._entries if not entry.ignored]

    def wants_search(
        self, causes: Iterable[Cause], series: Series, progress: Progress
    ) -> Cause | None:
        """The unexplained growth, if any, that is so near a verdict that a heap walk is due."""
        for cause in causes:
            if (
                cause.is_unsearched
                and cause.trend.windows >= SUSPICION
                and not self._is_claimed(cause)
            ):
                known = self._find(cause, taken=[])
                is_open = known is None or not (known.is_leak or known.ignored)
                outlook = forecast(cause, series, progress)
                if is_open and verdict.is_due(cause, series, self.rules, outlook, early=1):
                    return cause
        return None

    def note_growth(
        self,
        causes: Iterable[Cause],
        series: Series,
        progress: Progress,
        *,
        searchable: bool = True,
    ) -> list[Entry]:
        """Unexplained growth is confirmed only after heap walks, if those are to be had."""
        before = {entry: (entry.status, entry.confirmations) for entry in self._entries}
        rising: list[Entry] = []
        for cause in causes:
            outlook = forecast(cause, series, progress)
            if verdict.is_suspect(cause, self.rules, outlook) and not self._is_claimed(cause):
                rising.append(self._note(cause, series, outlook, rising, searchable))
        for entry in list(self._entries):
            self._follow_up(entry, series, rising)
        return [
            entry
            for entry in self.entries
            if (entry.status, entry.confirmations) != before.get(entry, (Status.SUSPECTED, 0))
        ]

    def note_waste(self, causes: Iterable[Cause], occasion: int) -> list[Entry]:
        """Sightings count once for each ``occasion``, such as an epoch."""
        changed = []
        for cause in causes:
            entry = self._find(cause, taken=[]) or self._open(cause)
            if entry.cause.grows and entry.status is not Status.SETTLED:
                if entry.is_leak or cause.sightings_needed > 1:
                    continue
            elif entry.is_leak and cause.retained < entry.cause.retained:
                continue
            entry.cause = cause
            if entry.is_leak:
                if entry.status is Status.CONFIRMED:
                    changed.append(entry)
                continue
            entry.sightings.add(occasion)
            entry.status = Status.SUSPECTED
            if len(entry.sightings) >= cause.sightings_needed:
                entry.status = Status.CONFIRMED
                changed.append(entry)
        return [entry for entry in changed if not entry.ignored]

    def _note(
        self,
        cause: Cause,
        series: Series,
        outlook: Forecast | None,
        taken: list[Entry],
        searchable: bool,
    ) -> Entry:
        entry = self._find(cause, taken) or self._open(cause)
        due = verdict.is_due(cause, series, self.rules, outlook)
        if not self._supersedes(cause, entry, due):
            return entry
        if not (cause.is_unsearched and entry.cause.searched):
            entry.cause = cause
        entry.forecast, entry.ignored = outlook, self._is_ignored(cause)
        entry.curve.append((series.last.reading.time, cause.retained))
        if due and not (cause.is_unsearched and searchable):
            entry.status, entry.windows_since_fix = Status.CONFIRMED, 0
            entry.confirmations += 1
        elif entry.status is Status.SETTLED:
            entry.status = Status.SUSPECTED
        return entry

    def _supersedes(self, cause: Cause, entry: Entry, due: bool) -> bool:
        """Whether a window's view of a cause is better than the one on record."""
        old = entry.cause
        if entry.is_being_fixed:  # the record keeps the rate before the fix, unless the fix fails
            proven = due and entry.windows_since_fix >= self.rules.patience
            return (
                proven
                and cause.unit == old.unit
                and cause.trend.per_window >= self._tolerance(entry)
            )
        if cause.unit == old.unit and old.grows:
            return True
        if entry.is_leak:
            return due and (not old.grows or (old.unit, cause.unit) == ("step", "epoch"))
        return due or cause.unit != "step"

    def _follow_up(self, entry: Entry, series: Series, rising: list[Entry]) -> None:
        cause = entry.cause
        if series.unit != cause.unit and (cause.unit, series.unit) != ("step", "epoch"):
            return
        if entry.is_being_fixed:
            entry.windows_since_fix += 1
            flat = verdict.is_flat(cause, series, self._tolerance(entry))
            flat = max(flat, verdict.windows_kept_down(cause, series))
            others = sum(e.cause.trend.per_window for e in rising if e is not entry)
            recent = min(entry.windows_since_fix, self.rules.patience + 1)
            if verdict.process_keeps_rising(cause, series, recent, others):
                entry.status = Status.CONFIRMED
            elif min(flat, entry.windows_since_fix) >= _WINDOWS_TO_PROVE_A_FIX:
                entry.status = Status.FIXED
        elif cause.grows and entry not in rising and entry.status is not Status.SETTLED:
            flat = verdict.is_flat(cause, series, self._tolerance(entry))
            if entry.is_leak:
                is_over = flat >= _WINDOWS_TO_SETTLE * cause.trend.period
                if is_over and entry.status is Status.CONFIRMED:
                    entry.status = Status.SETTLED
            elif series.last.census is not None:
                self._dismiss(entry, rising, flat)

    def _dismiss(self, suspect: Entry, rising: list[Entry], flat: int) -> None:
        """A named suspect that stops growing is worth a note. An unnamed one was warm-up."""
        absorbed = any(entry.cause.is_same_as(suspect.cause) for entry in rising)
        if absorbed or not suspect.cause.holdings or not flat:
            self._entries.remove(suspect)
        else:
            suspect.status = Status.SETTLED

    def _tolerance(self, entry: Entry) -> float:
        cause = entry.cause
        floor = (
            self.rules.named_floor
            if cause.holdings and not cause.charged
            else self.rules.unnamed_floor
        )
        if not entry.is_being_fixed:
            return min(floor, cause.trend.per_window / 2)
        return max(floor, (cause.trend.per_window or cause.retained) / 5)

    def _is_claimed(self, cause: Cause) -> bool:
        """Whether growth that no owner walk explains is already put down to something."""
        return cause.is_unsearched and any(
            entry.status is Status.CONFIRMED
            and entry.cause.device == cause.device
            and (entry.cause.charged or entry.cause.source in (Source.ORPHANS, Source.GARBAGE))
            and (entry.cause.grows or cause.trend.rise < 8 * entry.cause.retained)
            for entry in self._entries
        )

    def _find(self, cause: Cause, taken: list[Entry]) -> Entry | None:
        return next(
            (e for e in self._entries if e not in taken and e.cause.is_same_as(cause)), None
        )

    def _open(self, cause: Cause) -> Entry:
        if len(self._entries) >= _MOST_ENTRIES:
            self._entries.remove(min(self._entries, key=lambda e: (e.is_leak, e.cause.retained)))
        self._entries.append(Entry(cause, ignored=self._is_ignored(cause)))
        return self._entries[-1]

    def _is_ignored(self, cause: Cause) -> bool:
        patterns, holder = self.rules.ignore, cause.holder
        if kinds.of(cause).KIND in patterns or (holder and paths.covers(patterns, holder)):
            return True
        return bool(cause.holdings) and all(
            holding.bounded or paths.covers(patterns, paths.spell([holding.route]))
            for holding in cause.holdings
        )
