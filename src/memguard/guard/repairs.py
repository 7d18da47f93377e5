"""Which fix goes with which finding, when it runs, and how much it is measured to free."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from memguard import paths
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.tracker import Entry
from memguard.fixes.base import Attempt
from memguard.fixes.clear_session import clear_session
from memguard.fixes.collect import collect
from memguard.fixes.detach import Reach
from memguard.fixes.holders import HolderFixes
from memguard.fixes.trim import trim
from memguard.fixes.weaken import weaken
from memguard.guard.diagnoser import Diagnoser
from memguard.guard.fit import Fit
from memguard.guard.state.history import History
from memguard.observations import Reading
from memguard.records import FixResult, Status, Unit
from memguard.units import MIB

_WORTH_ANY_PAUSE = 64 * MIB

_REACH: dict[object, Reach] = {"safe": Reach.UNSEEN, "aggressive": Reach.ANY}

Fix = tuple[str, Callable[[], Attempt]]


class Repairs:
    def __init__(self, history: History, fit: Fit, diagnoser: Diagnoser) -> None:
        self._history = history
        self._has_session = fit.has_session
        self._config = config = history.config
        self._holders = HolderFixes(
            diagnoser.resolving,
            spill_dir=None if config.spill_dir == "auto" else Path(config.spill_dir),
            ignored=self._ignored_routes,
        )

    def run(self, unit: Unit | None, batch: object = None) -> bool:
        """Apply what is due as a window of ``unit`` closes. Returns whether anything ran."""
        if not (self._config.fixes or self._config.drop):
            return False
        ran = False
        for entry in self._history.tracker.entries:
            if entry.status is Status.SETTLED or not self._is_its_turn(entry, unit):
                continue
            fixes = [fix for fix in self._plan(entry, unit, batch) if self._may_help(entry, fix[0])]
            if fixes:
                ran |= self._run_round(entry, fixes, unit)
        return ran

    def _run_round(self, entry: Entry, fixes: list[Fix], unit: Unit | None) -> bool:
        budget, task = self._history.budget, f"fix {entry.kind}"
        is_own_window = entry.cause.unit in (unit, "step")
        # Whether a fix has stopped working must not wait for the budget.
        why = entry.serial, "fix", unit, bool(entry.fruitless_rounds)
        free = budget.allows(why, 2 * self._config.patience)
        if not (free or self._is_pressing(entry) or budget.affords(task, busy=True)):
            if is_own_window:
                entry.windows_since_fix = 0
            return False
        freed_before = entry.freed_bytes
        with budget.doing(task, free=free):
            for name, fix in fixes:
                with self._history.faults.contain(f"the {name} fix"):
                    self._apply(entry, name, fix)
        if entry.freed_bytes > freed_before:
            entry.fruitless_rounds = 0
        elif entry.cause.grows and is_own_window:
            entry.fruitless_rounds += 1
        return True

    def _plan(self, entry: Entry, unit: Unit | None, batch: object) -> Iterator[Fix]:
        cause, enabled = entry.cause, self._config.fixes
        if cause.source is Source.GARBAGE and "collect" in enabled:
            yield "collect", collect
        if cause.source is Source.SLACK and "trim" in enabled:
            yield "trim", trim
        if not entry.is_leak:
            return
        if cause.source is Source.HOLDER:
            yield from self._plan_for_holder(cause, batch)
        elif unit == cause.unit == "fit" and "clear_session" in enabled and self._has_session:
            yield "clear_session", clear_session

    def _plan_for_holder(self, cause: Cause, batch: object) -> Iterator[Fix]:
        enabled, holders, routes = self._config.fixes, self._holders, cause.routes
        if any("_gradient_registry" in step for step in routes[0]):
            if "weaken" in enabled:
                yield "weaken", partial(_then_collect, weaken)
        elif cause.grows and (named := self._named_for_dropping(cause)):
            drop = partial(holders.drop_old_entries, named, cause.entries_per_window, batch)
            # Models and figures sit in cycles, so dropping them frees nothing by itself.
            yield (
                "drop",
                partial(_then_collect, drop) if cause.charged or cause.total("models") else drop,
            )
        elif cause.total("stale") and ("drop" in enabled or self._named_for_dropping(cause)):
            yield "drop", partial(holders.drop_state_dicts, routes)
        else:
            if cause.total("graph_size") and "detach" in enabled:
                yield (
                    "detach",
                    partial(holders.detach, routes, _REACH.get(self._config.fix, Reach.DEAD)),
                )
            plain = cause.total("size") - cause.total("graph_size")
            movable = cause.total("tensors") and not any(h.buffer for h in cause.holdings)
            if cause.grows and movable and plain >= self._config.min_growth and "spill" in enabled:
                yield (
                    "spill",
                    partial(holders.spill, routes, batch, unseen=self._config.fix == "safe"),
                )

    def _named_for_dropping(self, cause: Cause) -> list[paths.Route]:
        patterns = self._config.drop
        if cause.holder and paths.covers(patterns, cause.holder):
            return list(cause.routes)
        return [route for route in cause.routes if paths.covers(patterns, paths.spell([route]))]

    def _ignored_routes(self) -> list[paths.Route]:
        walk, patterns = self._history.walk, self._config.ignore
        routes = walk[0].holdings if walk and patterns else ()
        return [route for route in routes if paths.covers(patterns, paths.spell([route]))]

    def _is_its_turn(self, entry: Entry, unit: Unit | None) -> bool:
        """At once, and then with each window: a slice's too, since an epoch may be long."""
        if not entry.fixes:
            return True
        return unit is not None and (unit == "fit") == (entry.cause.unit == "fit")

    def _may_help(self, entry: Entry, name: str) -> bool:
        """A fix that has freed nothing is not repeated. One that declined asks ever less often."""
        result = entry.fixes.get(name)
        if result is None or result.freed_bytes or (result.applied and entry.freed_bytes):
            return True
        entry.turns_declined[name] += 1
        return not result.applied and entry.turns_declined[name].bit_count() == 1

    def _is_pressing(self, entry: Entry) -> bool:
        reading = self._history.reading
        limits = (memory.limit for memory in reading.memory.values() if memory.limit)
        piled_up = reading.in_use - entry.in_use_at_fix
        return piled_up >= _WORTH_ANY_PAUSE or any(
            limit.headroom < 4 * piled_up for limit in limits
        )

    def _apply(self, entry: Entry, name: str, fix: Callable[[], Attempt]) -> None:
        result = entry.fixes.get(name) or FixResult(name, True, "it failed", time=time.time())
        entry.fixes[name] = result  # stands if the fix raises, and keeps it from being repeated
        before = _level(self._read(), name)
        attempt = fix()
        reading = self._read()
        after, entry.in_use_at_fix = _level(reading, name), reading.in_use
        noise = min(
            self._config.min_growth, (entry.cause.trend.per_window or entry.cause.retained) / 10
        )
        if attempt.applied and before - after > noise:
            entry.fixes[name] = replace(
                result,
                applied=True,
                note=attempt.note,
                bytes_before=before,
                bytes_after=after,
                freed_bytes=result.freed_bytes + before - after,
                times=result.times + 1,
            )
        elif not result.freed_bytes:
            entry.fixes[name] = replace(
                result,
                applied=attempt.applied,
                note=attempt.note,
                bytes_before=before,
                bytes_after=after,
                times=int(attempt.applied),
            )
        elif attempt.failed or (entry.fruitless_rounds and not attempt.applied):
            entry.fixes[name] = replace(result, note=attempt.note)

    def _read(self) -> Reading:
        return self._history.counters.read(thorough=True, insist=True)


def _level(reading: Reading, fix: str) -> int:
    """The figure that a fix is meant to lower."""
    if fix == "trim":
        return sum(memory.resident for memory in reading.memory.values())
    return reading.in_use + (reading.shared if fix == "drop" else 0)


def _then_collect(fix: Callable[[], Attempt]) -> Attempt:
    attempt = fix()
    if attempt.applied:
        collect()
    return attempt
