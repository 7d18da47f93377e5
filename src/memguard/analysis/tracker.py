"""The life of each finding. Nothing else changes one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from memguard.analysis import kinds
from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Bound, Cause, Row
from memguard.analysis.fix_trial import status_under_fix
from memguard.analysis.growing_holders import Group
from memguard.analysis.thresholds import KEEPS_PACE, KEPT, LEEWAY, SUSPICION, Rules, explains
from memguard.analysis.timeline import Growth
from memguard.analysis.verdict import Verdict
from memguard.records import HOST, Status, paths
from memguard.records.observations import Mark, Moment, Observation, Progress, Round
from memguard.records.paths import Route

_EMPTIED = "it was seen to be emptied, so it only raises the peak"


class Tracker:
    def __init__(self, rules: Rules) -> None:
        self.leads: list[tuple[Route, ...]] = []  # the holders that are worth following
        self.is_undecided = False  # something rises that has yet to have its verdict
        self._rules = rules
        self._entries: dict[int, Entry] = {}

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def note(
        self,
        groups: Sequence[Group],
        verdicts: Sequence[Verdict],
        waste: Iterable[Cause],
        last: Observation,
        progress: Progress,
    ) -> None:
        untold, early = dict(self._entries), False
        for verdict in verdicts:
            # Holders that gained in step come apart once they stop, and each is still that entry.
            free = (e for e in self.entries if e.serial in untold or e.status is Status.SETTLED)
            same = (e for e in free if e.cause.is_same_as(verdict.cause))
            entry = max(same, key=lambda each: each.is_leak, default=None)
            if status := verdict.status:
                entry = untold.pop(entry.serial, entry) if entry else Entry(verdict.cause)
                self._put(self._grown(entry, verdict, status, last))
            trend = verdict.cause.trend
            is_fresh = last.at.boundaries - trend.end.boundaries < self._rules.patience
            early |= entry is None and trend.rises < SUSPICION and is_fresh
        leaks = [e.cause for e in self.entries if e.is_leak and e.serial not in untold]
        for entry in untold.values():
            if entry.cause.grows and not entry.rounds and any(map(entry.cause.is_same_as, leaks)):
                del self._entries[entry.serial]  # a part of that one, which was noted before it
            elif heir := _heir_of(entry.cause, verdicts, last):
                self._hand_over(entry, heir)
            else:
                self._note_no_growth(entry, last, progress)
        for cause in waste:
            self._note_waste(cause, last.at)
        if last.census:
            self._note_leads(groups, verdicts)
        awaits = early or any(_awaits_evidence(e, last.at) for e in self.entries)
        self.is_undecided = awaits and not last.at.is_outside  # there, growth is no verdict's start

    def _note_leads(self, groups: Sequence[Group], verdicts: Sequence[Verdict]) -> None:
        """Those that have risen by a floor, or that may hide memory."""
        causes = [*(v.cause for v in verdicts), *(e.cause for e in self.entries if e.is_open)]
        risen = [route for cause in causes for route in cause.routes]
        being_fixed = [route for e in self.entries if e.is_being_fixed for route in e.cause.routes]
        self.leads = [
            routes
            for group in groups
            for routes in [tuple(holding.route for holding in group)]
            if paths.overlap(routes, risen) or any(h.units and not h.sized for h in group)
            if not paths.overlap(routes, being_fixed)
        ]

    def settle(self) -> None:
        """A fit has taken over, so what grew outside it was set-up. Only large piles are noted."""
        for entry in (each for each in self.entries if each.status is not Status.SETTLED):
            is_a_pile = entry.cause.entry_rate > 0 and entry.cause.retained >= self._rules.large
            if entry.cause.grows and (is_a_pile or entry.is_leak):
                self._put(replace(entry, status=Status.SETTLED, forecast=None))
            else:
                del self._entries[entry.serial]
        self.leads, self.is_undecided = [], False

    def note_round(self, serial: int, latest: Round | None) -> None:
        """None for a turn at which no fix had reason to run."""
        entry = self._entries[serial]
        entry = replace(entry, turns=entry.turns + 1)
        if latest is not None:
            kept = entry.rounds[1:][-KEPT:]
            entry = replace(entry, rounds=(*entry.rounds[:1], *kept, latest))
            if entry.is_being_fixed and entry.status is not Status.BOUNDED:
                entry = replace(entry, status=status_under_fix(entry, self.entries, self._rules))
                self.leads = [r for r in self.leads if not paths.overlap(r, entry.cause.routes)]
        self._put(entry)

    def _grown(self, entry: Entry, verdict: Verdict, status: Status, last: Observation) -> Entry:
        cause, old, progress = verdict.cause, entry.cause, verdict.progress
        if entry.is_being_fixed:  # the record keeps the rate from before
            return entry
        is_as_before = entry.sightings or cause.retained <= (1 + LEEWAY) * old.retained
        is_over = not old.grows or entry.status is Status.SETTLED
        is_news = status is Status.CONFIRMED or cause.spans_fits  # it may settle in every fit
        if is_over and is_as_before and not is_news:
            return entry
        if entry.is_leak and old.grows and not cause.holdings:
            cause = replace(cause, phase=old.phase)  # from here on, phases may pass unread
        forecast = verdict.forecast
        if status is Status.CONFIRMED:
            entry = replace(entry, confirmed_in=cause.trend.end.fit)
        elif forecast and forecast.before_end is not False and not entry.is_leak:
            forecast = forecast if cause.trend.may_last(forecast.left, progress) else None
        has_risen = not entry.curve or cause.trend.end is last.at
        curve = (*entry.curve[-KEPT:], (last.reading.time, cause.retained))
        return replace(
            entry,
            cause=cause,
            status=entry.status if entry.is_leak and status is not Status.CONFIRMED else status,
            forecast=forecast,
            ignored=self._is_ignored(cause),
            per_epoch=cause.trend.per_epoch(progress),
            curve=curve if has_risen else entry.curve,
        )

    def _note_no_growth(self, entry: Entry, last: Observation, progress: Progress) -> None:
        cause, trend, now = entry.cause, entry.cause.trend, last.at
        needs_malloc = cause.device == HOST and trend.floor < self._rules.resident_floor
        has_looked = last.reading.exact or not needs_malloc
        if entry.is_followed:
            has_looked = last.knows(cause.routes)
        if cause.row is Row.WORKERS:
            has_looked = last.reading.workers is not None or Mark.FIT in now.marks
        if not (entry.is_open and has_looked):
            return
        has_settled = trend.has_levelled_off(now, progress)
        if entry.confirmed_in:
            self._put(replace(entry, status=Status.SETTLED) if has_settled else entry)
        elif not entry.is_followed:  # warm-up of some library. The account still has its bytes
            # Outside a fit, the end may be the teardown of a program that leaked all along.
            if has_settled if now.is_outside else trend.is_comparable_at(now):
                del self._entries[entry.serial]
        elif _has_shrunk(cause, last):
            if not _has_only_lost_its_size(cause, last):
                self._note_emptied(entry, now)
        elif has_settled:
            self._put(replace(entry, status=Status.SETTLED))
        elif Mark.FIT in now.marks and cause.bound and cause.bound.within_pass:
            self._put(replace(entry, status=Status.SUSPECTED, cause=replace(cause, bound=None)))

    def _hand_over(self, entry: Entry, heir: Verdict) -> None:
        """The same container under a new name keeps its past. Any other has its own."""
        old, new = entry.cause, heir.cause
        if heir.status is None and new.largest.type_name == old.largest.type_name:
            cause = replace(old, holdings=new.holdings, retained=new.retained)
            self._put(replace(entry, cause=cause, ignored=self._is_ignored(cause)))
        elif not entry.is_leak:
            del self._entries[entry.serial]

    def _note_emptied(self, entry: Entry, now: Moment) -> None:
        cause = entry.cause
        if cause.retained < self._rules.substantial or cause.trend.end.fit != now.fit:
            del self._entries[entry.serial]
            return
        peak = replace(cause, trend=Growth(), bound=Bound(_EMPTIED, cause.retained))
        self._put(replace(entry, cause=peak, status=Status.BOUNDED, forecast=None, per_epoch=None))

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

    def _put(self, entry: Entry) -> None:
        self._entries[entry.serial] = entry
        if len(self._entries) > KEPT:
            least = min(self.entries[:-1], key=lambda e: (e.is_leak, e.cause.retained))
            del self._entries[least.serial]

    def _is_ignored(self, cause: Cause) -> bool:
        patterns, routes = self._rules.ignore, cause.routes
        if cause.is_second or kinds.of(cause).KIND in patterns or cause.is_covered_by(patterns):
            return True
        return bool(routes) and all(paths.covers_routes(patterns, [each]) for each in routes)


def _awaits_evidence(entry: Entry, now: Moment) -> bool:
    """Each fit that leaks must hear of it. A doubt waits for room to run short, which is slow."""
    if entry.status is Status.CONFIRMED:
        return entry.is_open and entry.confirmed_in < now.fit
    if bound := entry.cause.bound:
        return entry.is_open and bound.within_pass
    return entry.status is Status.SUSPECTED and not entry.ignored


def _heir_of(cause: Cause, verdicts: Sequence[Verdict], last: Observation) -> Verdict | None:
    """The holder that gained what this one has just lost, as when a function returns its list."""
    size = cause.total("size")
    is_seen = last.at.is_outside and cause.grows and last.knows(cause.routes)
    if not (is_seen and _has_shrunk(cause, last)):
        return None
    risen = (v for v in verdicts if v.cause.holdings and v.cause.trend.end is last.at)
    return next((v for v in risen if v.cause.trend.last_rise >= KEEPS_PACE * size), None)


def _has_shrunk(cause: Cause, last: Observation) -> bool:
    return not explains(last.size_at(cause.routes), cause.total("size"))


def _has_only_lost_its_size(cause: Cause, last: Observation) -> bool:
    """A graph is charged to the first variable that leads to it, and is unread during backward."""
    held = (last.holdings[route] for route in cause.routes if route in last.holdings)
    return cause.has_graph and sum(holding.units for holding in held) >= cause.total("units") > 0
