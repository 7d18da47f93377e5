"""Closing a window: walk if there is reason to, analyse, and enter the result in the tracker."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from memguard.analysis import attribution as growth
from memguard.analysis import static_waste as waste
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.tracker import Entry
from memguard.guard.fit import Fit
from memguard.guard.state.history import History
from memguard.guard.state.timeline import Timeline
from memguard.measure.source.locate import store_search
from memguard.measure.walk.census import take_census
from memguard.measure.walk.heap_search import HeapSearch
from memguard.measure.walk.resolve import Resolver, resolving
from memguard.observations import BatchPair, Census, Observation, Pass, Progress, Series
from memguard.records import HOST, Phase, Status

_ROUTES_PROBED = 8  # of each cause
_SURVEYED_EPOCHS = 3
_HEAP_WALKS = 5  # for each reason


class Diagnoser:
    """Gathers the evidence during one fit."""

    def __init__(self, history: History, fit: Fit) -> None:
        self._news: list[Entry] = []
        self._history = history
        self._rules, self._budget = history.rules, history.budget
        self._fit = fit
        self._thread = threading.get_ident()
        self._early: Observation | None = None

    def take_news(self) -> list[Entry]:
        """The entries whose status changed, or that were confirmed again, since the last call."""
        news, self._news = self._news, []
        for entry in news:
            self.locate(entry)
        return news

    def checkpoint_size(self) -> int:
        """Host memory that a save may take: it serialises everything before it writes."""
        history = self._history
        if history.walk is None and self._budget.allows("checkpoint size", 1):
            self.walk(free=True)
        parts = history.walk[0].breakdown.values() if history.walk else ()
        # Before the first step there is no optimizer state yet, so assume Adam's.
        return 2 * sum(
            p.parameters + p.buffers + (p.optimizer_state or 2 * p.parameters) for p in parts
        )

    def resolving(self, task: str = "probe") -> AbstractContextManager[Resolver]:
        return resolving(self._fit.subject(), self._thread, task)

    def close_window(
        self,
        timeline: Timeline,
        position: int,
        progress: Progress,
        within: Pass | None,
        reason: Hashable,
    ) -> None:
        """``reason`` asks for a walk, which it gets the first few times."""
        history = self._history
        timeline.add(self._observation(position))
        history.most_windows = max(history.most_windows, timeline.windows)
        with history.faults.contain("the analysis"):
            timeline.note_rising(growth.counters_rise(timeline.series(), self._rules))
            if census := self._census_if_due(timeline, reason):
                timeline.attach_census(census)
            self._judge(timeline, within, progress)

    def look_early(self) -> None:
        """After a pass's first step: the baseline for graphs that pile up within an epoch."""
        census = self.walk(free=True)
        self._early = self._observation(0, census) if census else None

    def wants_early_look(self) -> bool:
        late = self._history.late_census
        return (
            late is not None
            and waste.may_keep_graphs(late, self._rules)
            and not any(e.is_leak and e.cause.has_graph for e in self._history.tracker.entries)
            and self._budget.allows("early look", _SURVEYED_EPOCHS)
        )

    def wants_late_look(self) -> bool:
        """A state dict saved at each epoch's end owns nothing there; only training shows it."""
        walk = self._history.walk
        return (
            self._budget.allows("late look", _SURVEYED_EPOCHS)
            or self._early is not None
            or bool(walk and walk[0].state_dicts and self._budget.allows("state dict", 3))
        )

    def look_late(self) -> None:
        """Before a pass's last step: waste that the epoch's end would hide."""
        history, early, self._early = self._history, self._early, None
        previous, history.late_census = history.late_census, self.walk(free=True, garbage=True)
        if (census := history.late_census) is None:
            return
        with history.faults.contain("the analysis"):
            self._note_waste(self._waste_in(census, Phase.TRAIN))
            if previous and early:
                late = self._observation(0, census)
                self._note_waste(waste.graphs_kept_for_an_epoch(previous, early, late, self._rules))

    def compare_batches(self, pairs: Iterable[BatchPair], occasion: int) -> None:
        with self._history.faults.contain("the analysis"):
            for pair in pairs:
                self._news += self._history.tracker.note_waste(
                    waste.spike(pair, self._rules), occasion
                )

    def probe(self, ended: Phase | None) -> None:
        history = self._history
        if history.probe.is_watching:
            with (
                history.faults.contain("the walk"),
                self._budget.doing("probe", free=True),
                self.resolving() as resolver,
            ):
                history.probe.look(resolver, ended)

    def locate(self, entry: Entry) -> None:
        is_unplaced = entry.cause.holdings and entry.location is None
        if is_unplaced and self._budget.allows((entry.serial, "line", entry.status), 1):
            with (
                self._history.faults.contain("the search for the line"),
                self._budget.doing("locate", free=True),
            ):
                largest = max(entry.cause.holdings, key=lambda holding: holding.size)
                with self.resolving("locate") as resolver:
                    search = store_search(resolver, largest.route, entry.cause.phase)
                if store := search():
                    entry.location, entry.function = store.location, store.function

    def walk(self, *, free: bool, garbage: bool = False) -> Census | None:
        history = self._history
        with history.faults.contain("the walk"), self._budget.doing("walk", free=free):
            census = take_census(
                self._fit.subject(),
                self._thread,
                garbage=garbage,
                earlier_models=history.living_models(),
                previous=history.walk[0] if history.walk else None,
            )
            history.note_walk(census)
            return census
        return None

    def _observation(self, position: int, census: Census | None = None) -> Observation:
        history = self._history
        return Observation(
            0, position, history.reading, census, None, dict(history.by_phase), history.passes
        )

    def _census_if_due(self, timeline: Timeline, reason: Hashable) -> Census | None:
        history = self._history
        if history.walk and history.walk[1] is history.reading:  # an epoch and a fit end together
            return history.walk[0]
        free = any(
            self._budget.allows(why, times) for why, times in self._reasons(timeline, reason)
        )
        if not (free or self._budget.affords("walk", busy=bool(history.tracker.entries))):
            return None
        return self.walk(free=free, garbage=self._is_restless(timeline))

    def _reasons(self, timeline: Timeline, given: Hashable) -> Iterator[tuple[Hashable, int]]:
        """The reasons to walk now whatever the budget, each with the walks it is worth."""
        unit, enough = timeline.unit, self._rules.patience + 2
        entries = self._history.tracker.entries
        if unit != "step":
            yield ("opening", unit), enough
            if timeline.windows.bit_count() == 1:  # ever rarer, so that no long run goes unseen
                yield ("doubling", unit, timeline.windows), 1
        if timeline.rising or (timeline.turns and any(entry.is_leak for entry in entries)):
            # Slices count their turns afresh in each pass, so a doubled gain is a new reason.
            scale = self._history.gain.bit_length() if unit == "step" else 0
            yield ("counters", unit, timeline.turns, scale), enough
        for entry in entries:
            if entry.status is Status.FIXED and entry.fruitless_rounds and timeline.rising:
                yield (entry.serial, "relapse"), 2 * enough
            is_open = entry.status is Status.SUSPECTED or (
                entry.status is Status.CONFIRMED and entry.is_being_fixed
            )
            if (
                is_open
                and entry.cause.source is not Source.SLACK
                and entry.cause.unit in (unit, "step")
            ):
                yield (entry.serial, entry.status, unit), enough
        if given is not None:
            yield given, 3

    def _is_restless(self, timeline: Timeline) -> bool:
        """Garbage that is worth a warning moves the counters."""
        recent = [o.reading.in_use for o in timeline.series().observations[-3:]]
        return max(recent) - min(recent) >= self._rules.garbage_floor / 8

    def _judge(self, timeline: Timeline, within: Pass | None, progress: Progress) -> None:
        history, series = self._history, timeline.series(within)
        causes = growth.diagnose(series, self._rules, history.probe.phases)
        searchable = True
        if reason := self._reason_to_search(causes, series, progress):
            heap = self._walk_heap(reason) if self._budget.allows(reason, _HEAP_WALKS) else None
            searchable = heap is not None
            if heap:
                timeline.attach_heap(heap)
                series = timeline.series(within)
                causes = growth.diagnose(series, self._rules, history.probe.phases)
        if history.config.inspect_layers:
            with (
                history.faults.contain("layer inspection"),
                self._budget.doing("layers", free=True),
            ):
                causes = [history.inspection.explain(cause, self._fit.subject) for cause in causes]
        if census := series.last.heap or series.last.census:
            self._note_waste(self._waste_in(census, growth.busiest_phase(series)))
        self._news += history.tracker.note_growth(causes, series, progress, searchable=searchable)
        routes = (r for c in causes for r in c.routes[:_ROUTES_PROBED] if not c.holdings[0].bounded)
        if history.probe.watch(routes):
            self.probe(None)

    def _reason_to_search(
        self, causes: list[Cause], series: Series, progress: Progress
    ) -> Hashable:
        tracker, census = self._history.tracker, series.last.census
        if cause := tracker.wants_search(causes, series, progress):
            return "unexplained", series.unit, cause.device, cause.trend.start
        for entry in tracker.entries:
            if _awaits_second_heap_walk(entry, series):
                return "garbage", entry.serial
        # The model just before this one may be garbage in any program that never collects.
        if series.unit == "fit" and census and census.stranded >= 2:
            known = (e for e in tracker.entries if e.is_leak or e.is_being_fixed)
            return None if any(entry.cause.unit == "fit" for entry in known) else "stranded"
        return None

    def _walk_heap(self, reason: Any) -> Census | None:
        history = self._history
        limit = history.reading.memory[HOST].limit
        if history.heap_search[0] != reason:
            history.heap_search = reason, HeapSearch()
        with history.faults.contain("the walk"), self._budget.doing("heap walk", free=True):
            history.counters.read(workers=True)
            heap = history.heap_search[1].walk(
                self._fit.subject(),
                self._thread,
                limit.headroom if limit else None,
                libraries=reason[0] == "unexplained",
            )
            history.counters.discount_workers()
            for skipped in heap.skipped if heap else ():
                history.remark(skipped)
            return heap
        return None

    def _waste_in(self, census: Census, phase: Phase) -> Iterator[Cause]:
        history = self._history
        yield from waste.stale_state(census)
        yield from waste.waiting_garbage(
            census,
            self._rules,
            phase,
            fits=history.fits,
            gained=history.unowned_gain(),
            inherited=history.inherited_garbage.size,
        )

    def _note_waste(self, causes: Iterable[Cause]) -> None:
        history = self._history
        self._news += history.tracker.note_waste(causes, history.passes)


def _awaits_second_heap_walk(entry: Entry, series: Series) -> bool:
    """Garbage must be seen twice, and an owner walk sees only the young."""
    cause, census = entry.cause, series.last.census
    if entry.status is not Status.SUSPECTED or cause.source is not Source.GARBAGE:
        return False
    young = census.garbage.size if census and census.garbage else 0
    is_rising = growth.latest_rise(series) > 0
    return cause.unit == series.unit and young < cause.retained / 2 and is_rising
