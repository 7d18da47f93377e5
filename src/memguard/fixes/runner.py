"""Running a finding's fixes for one round, and measuring what each of them frees."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Row
from memguard.analysis.thresholds import is_room_short
from memguard.config import Config
from memguard.fixes import registry
from memguard.fixes.base import Attempt
from memguard.fixes.holders import HolderFixes
from memguard.measure.walk.resolve import resolving
from memguard.measure.walk.roots import Subject
from memguard.records import HOST, FixResult, paths
from memguard.records.observations import Observation, Reading, Round

_FAILED = "it failed"
_NOISE = 1 / 10  # of a window's growth: a smaller fall is not put down to the fix


class FixRunner:
    """It changes no finding: what it did goes back to the tracker as a ``Round``."""

    def __init__(
        self,
        config: Config,
        subject: Callable[[], Subject],
        thread: int,
        *,
        has_session: bool,
        read: Callable[[], Reading],
        contain: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._config, self._has_session = config, has_session
        self._read, self._contain = read, contain
        self._holders = HolderFixes(
            lambda task: resolving(subject(), thread, task),
            spill_dir=None if config.spill_dir == "auto" else Path(config.spill_dir),
        )

    def has_plan(self, entry: Entry) -> bool:
        return bool(self._config.fixes or self._config.drop) and any(
            registry.plan(self._job(entry))
        )

    def offers(self, entry: Entry) -> dict[str, str]:
        hints = registry.offers(self._job(entry))
        cause = entry.cause
        if cause.spans_fits or cause.row not in (Row.UNEXPLAINED, Row.ORPHANS):
            return hints
        if cause.device == HOST and not (self._config.trace_native or cause.usage.location):
            hints["trace"] = "trace_native=True finds the line that allocates it, with memray"
        if cause.row is Row.UNEXPLAINED and not self._config.inspect_layers:
            hints["layers"] = "inspect_layers=True searches the layers for it"
        return hints

    def run(
        self, entry: Entry, last: Observation, batch: object, routes: Iterable[paths.Route]
    ) -> Round | None:
        """``routes`` are all those known, among which the ones in ``ignore`` are looked for."""
        job, results = self._job(entry), {result.name: result for result in entry.fixes}
        fixes = [fix for fix in registry.plan(job) if _may_help(entry, results.get(fix.name))]
        if not fixes:
            return None
        patterns = self._config.ignore
        ignored = [r for r in routes if patterns and paths.covers_routes(patterns, [r])]
        first = before = self._read()
        is_unfinished = False
        with self._holders.sparing(ignored, batch):
            for fix in fixes:
                # This stands if the fix raises, and keeps it from being repeated.
                failure = FixResult(fix.name, True, _FAILED, time=time.time())
                result = results[fix.name] = results.get(fix.name, failure)
                with self._contain(f"the {fix.name} fix"):
                    attempt = fix.run(job)
                    # A pause is better than an end.
                    while attempt.unfinished and is_room_short(
                        last.reading.headroom, entry.cause.retained
                    ):
                        attempt = replace(fix.run(job), applied=attempt.applied)
                    after = self._read()
                    results[fix.name] = self._measured(entry, result, attempt, before, after)
                    before, is_unfinished = after, is_unfinished or attempt.unfinished
        have_freed = {result.name for result in results.values() if result.freed_bytes}
        start, end = _round_levels(first, before, entry.cause.device, have_freed)
        return Round(last.at, tuple(results.values()), start, end, before.total, is_unfinished)

    def _job(self, entry: Entry) -> registry.Job:
        return registry.Job(entry, self._config, self._holders, self._has_session)

    def _measured(
        self, entry: Entry, result: FixResult, attempt: Attempt, *readings: Reading
    ) -> FixResult:
        before, after = (_level(reading, result.name) for reading in readings)
        window = entry.cause.trend.per_rise or entry.cause.retained
        has_freed = attempt.applied and before - after > min(
            self._config.min_growth, _NOISE * window
        )
        if result.freed_bytes and not has_freed:
            # Say why only if that may matter: a turn can come with nothing new to move.
            is_stuck = attempt.failed or (attempt.left_some and not attempt.applied)
            return replace(result, note=attempt.note) if is_stuck else result
        return replace(
            result,
            applied=attempt.applied,
            note=attempt.note,
            bytes_before=before,
            bytes_after=after,
            freed_bytes=result.freed_bytes + (before - after if has_freed else 0),
            times=result.times + 1 if result.freed_bytes else int(attempt.applied),
        )


def _may_help(entry: Entry, result: FixResult | None) -> bool:
    """Fixes that have freed nothing are not repeated. One that declined asks ever less often."""
    if result is None or entry.rounds[-1].unfinished or any(r.freed_bytes for r in entry.fixes):
        return result is None or result.note != _FAILED
    return not result.applied and entry.turns.bit_count() == 1


def _round_levels(first: Reading, last: Reading, device: str, fixes: set[str]) -> tuple[int, int]:
    """Before and after a round, by the measure that these fixes are meant to lower."""
    if "trim" in fixes:
        return first.occupied(device), last.occupied(device)
    # Spilled pages come back when they are edited, and only resident memory shows that. Before
    # the round it also has the heap's idle pages, which come and go with the temporaries.
    end = last.occupied(device) if "spill" in fixes else last.allocated(device)
    return end + first.allocated(device) - last.allocated(device), end


def _level(reading: Reading, fix: str) -> int:
    """The figure that a fix is meant to lower."""
    if fix == "trim":
        return sum(memory.resident for memory in reading.memory.values())
    return reading.total if fix == "drop" else reading.in_use
