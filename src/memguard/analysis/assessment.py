"""The way into the analysis: the series in; verdicts, and requests for more evidence, out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from memguard.analysis import thresholds
from memguard.analysis.attribution import diagnose
from memguard.analysis.bounds import find_bound
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.forecast import forecast
from memguard.analysis.garbage import harmless_rise, may_hide_garbage
from memguard.analysis.partial_epochs import per_whole_epoch
from memguard.analysis.requests import (
    ExplainNative,
    FindPhase,
    InspectLayers,
    LookInWorkers,
    ReadSource,
    Request,
    SearchHeap,
)
from memguard.analysis.static_waste import find_waste
from memguard.analysis.thresholds import Thresholds, explains
from memguard.analysis.tracker import Entry
from memguard.analysis.verdict import Verdict
from memguard.analysis.views import Series, views_of
from memguard.observations import Clues, Mark, Moment, Progress, Usage
from memguard.records import Phase, Status


@dataclass(frozen=True)
class Assessment:
    growth: list[tuple[Verdict, Status | None]]
    waste: list[Cause]
    requests: list[Request]


def assess(
    series: Series, progress: Progress, clues: Clues, entries: list[Entry], rules: Thresholds
) -> Assessment:
    growth, requests = [], list[Request]()
    for verdict in _verdicts(series, progress, clues, entries, rules):
        cause, status = verdict.cause, verdict.status
        if cause.holdings and (status or not cause.charged):  # one such rise is any warm-up
            requests.append(FindPhase(cause.routes[: thresholds.MOST_ROUTES]))
        if status and cause.source is Source.NATIVE and cause.unit != "fit":
            requests.append(InspectLayers(cause.phase is not Phase.VALIDATION, cause.searched > 0))
        if status and cause.source is Source.WORKERS:
            requests.append(LookInWorkers())
        if status and cause.source in (Source.NATIVE, Source.ORPHANS):
            growth_seen = cause.phase, cause.device, cause.unit, cause.trend.rate
            is_early = cause.unit == "step" and not _is_near(verdict, series[-1].at)
            requests.append(ExplainNative(cause.searched > 0, *growth_seen, optional=is_early))
        if status and _awaits_search(verdict, series, clues, entries):
            since, rise = cause.trend.start.serial, harmless_rise(cause.trend, series, rules)
            requests.append(SearchHeap(libraries=True, since=since, harmless=rise))
            can_wait = cause.unit == "fit" or Mark.FIT not in series[-1].at.marks
            status = Status.SUSPECTED if can_wait and not verdict.is_urgent else status
        gained = clues.running_out.get(cause.device)
        if status is Status.SUSPECTED and gained and explains(cause.trend.rise, gained):
            status = Status.CONFIRMED  # there is no room for more evidence
        growth.append((verdict, status))
    waste = list(find_waste(series, rules, clues))
    judged = [(verdict.cause, status) for verdict, status in growth if status]
    for cause, status in (*judged, *((each, Status.CONFIRMED) for each in waste)):
        if cause.holdings:
            is_needed = _rests_on_the_source(cause, status, series[-1].at)
            requests.append(ReadSource(cause.largest.route, cause.phase, optional=not is_needed))
    if may_hide_garbage(series, entries, rules):
        requests.append(SearchHeap(libraries=False))
    return Assessment(growth, waste, requests)


def _verdicts(
    series: Series, progress: Progress, clues: Clues, entries: list[Entry], rules: Thresholds
) -> Iterator[Verdict]:
    now, by_step = series[-1].at, list[Cause]()
    for view in views_of(series):
        for cause in diagnose(view, series, rules, clues):
            if known := next((entry for entry in entries if _accounts_for(entry, cause)), None):
                if not (cause.is_unsearched and known.is_leak and known.cause.is_beyond_walks):
                    continue
                retained = max(cause.retained, known.cause.retained)
                cause = replace(known.cause, unit=cause.unit, trend=cause.trend, retained=retained)
            cause = per_whole_epoch(_with_pointer(cause, clues), by_step, progress.steps_per_epoch)
            if view.unit == "step":
                by_step.append(cause)
            cause = replace(cause, bound=find_bound(cause, now, progress))
            outlook = forecast(cause, view, progress, clues.transients, rules.patience)
            yield Verdict(cause, now, progress, outlook, rules)


def _is_near(verdict: Verdict, now: Moment) -> bool:
    """To the last word on it."""
    is_due = verdict.status is Status.CONFIRMED or Mark.FIT in now.marks
    return is_due or verdict.is_complete(thresholds.SEARCH_LEAD)


def _rests_on_the_source(cause: Cause, status: Status, now: Moment) -> bool:
    """No line of the program caps a count of traces, and a capacity needs no line to cap it."""
    if status is Status.SUSPECTED:
        return not cause.total("traces") or Mark.FIT in now.marks
    return status is Status.CONFIRMED or not cause.has_capacity


def _with_pointer(cause: Cause, clues: Clues) -> Cause:
    if cause.source is Source.WORKERS:
        pointer = clues.in_workers
    else:
        pointer = clues.in_native_code if cause.source in (Source.NATIVE, Source.ORPHANS) else None
    if pointer is None:
        return cause
    return replace(cause, pointer=pointer, usage=Usage(pointer.location, pointer.function))


def _accounts_for(entry: Entry, unexplained: Cause) -> bool:
    """Whether growth that no owner walk explains is already put down to something."""
    known = entry.cause
    if known.device != unexplained.device or entry.status in (Status.SETTLED, Status.FIXED):
        return False
    if unexplained.source is Source.SLACK:  # spilled pages come back when they are edited
        return entry.is_being_fixed and known.source is Source.HOLDER
    if not unexplained.is_unsearched:
        return False
    if known.source is Source.GARBAGE:
        return entry.is_leak or explains(known.retained, unexplained.trend.rise)
    return entry.status is not Status.SUSPECTED if known.is_beyond_walks else known.charged


def _awaits_search(verdict: Verdict, series: Series, clues: Clues, entries: list[Entry]) -> bool:
    cause = verdict.cause
    if not cause.is_unsearched or cause.bound or not clues.can_search:
        return False
    if any(e.cause.is_same_as(cause) and (e.is_leak or e.ignored) for e in entries):
        return False
    since = cause.trend.start.serial
    tries = [o.heap.has_libraries for o in series if o.heap and o.at.serial >= since]
    is_hopeless = len(tries) >= thresholds.SEARCHES_TO_GIVE_UP and sum(tries) < 2
    is_near = verdict.is_complete(thresholds.SEARCH_LEAD) or verdict.status is Status.CONFIRMED
    return is_near and not is_hopeless
