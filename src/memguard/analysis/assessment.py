"""The way into the analysis: the ledger in; verdicts, and requests for more evidence, out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from memguard.analysis import second_routes
from memguard.analysis.bounds import find_bound
from memguard.analysis.causes import Causes
from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Cause, Row
from memguard.analysis.forecast import forecast
from memguard.analysis.garbage import may_hide_garbage
from memguard.analysis.growing_holders import Group, by_cause, growing_holders
from memguard.analysis.ledger import Ledger
from memguard.analysis.requests import (
    ExplainNative,
    InspectLayers,
    LookInWorkers,
    ReadSource,
    Request,
    SearchHeap,
    WalkOwners,
)
from memguard.analysis.thresholds import RECENT, SUSPICION, TRUST, explains
from memguard.analysis.tracker import Tracker
from memguard.analysis.verdict import Verdict
from memguard.analysis.waste import find_waste
from memguard.records import Phase, Status
from memguard.records.observations import Clues, Mark, Progress, Usage
from memguard.records.paths import overlap


@dataclass(frozen=True)
class Assessment:
    groups: list[Group]  # the holders that were looked at
    verdicts: list[Verdict]
    waste: list[Cause]
    requests: list[Request]


def assess(ledger: Ledger, progress: Progress, clues: Clues, tracker: Tracker) -> Assessment:
    groups, entries, now = _groups(ledger, clues, tracker), tracker.entries, ledger.last.at
    verdicts, requests = list[Verdict](), list[Request]()
    for row in Causes(ledger, groups, clues):
        cause = _as_known(row, entries)
        if cause is None or (cause is not row and any(cause.is_same_as(v.cause) for v in verdicts)):
            continue
        cause = _with_pointer(cause, clues)
        cause = replace(cause, bound=find_bound(cause, now, progress))
        outlook = forecast(cause, ledger, progress, clues.transients)
        memory = ledger.last.reading.memory.get(cause.device)
        counts = cause.counts_towards(memory.limit if memory else None)
        ran_out_after = clues.running_out.get(cause.device, 0) if counts else 0
        verdict = Verdict(cause, now, progress, outlook, ledger.rules, ran_out_after)
        known = next((entry for entry in entries if entry.cause.is_same_as(cause)), None)
        if status := verdict.status:
            if cause.is_unsearched and not (known or ledger.last.census):
                continue  # most likely a holder that no walk has met yet
            is_news = status is Status.CONFIRMED and not (known and known.confirmed_in == now.fit)
            requests += [WalkOwners()] * (is_news and cause.row is not Row.WORKERS)
            requests += _for_evidence(verdict)
            if _awaits_search(verdict, ledger, clues, known):
                requests += _searches(cause, ledger)
                has_time = cause.spans_fits or Mark.FIT not in now.marks
                verdict = replace(verdict, awaits_search=has_time)
        verdicts.append(verdict)
    requests += second_routes.comparisons(verdicts)
    verdicts = second_routes.marked(verdicts, clues, entries)
    waste = list(find_waste(ledger, clues))
    requests += (ReadSource(cause.largest.route, cause.phase) for cause in waste if cause.holdings)
    if may_hide_garbage(ledger, entries):
        requests.append(SearchHeap(libraries=False))
    return Assessment(groups, verdicts, waste, requests)


def _groups(ledger: Ledger, clues: Clues, tracker: Tracker) -> list[Group]:
    """Those that rose in the latest walk or are under suspicion, as they are now."""
    last = ledger.last
    holdings = growing_holders(ledger) if last.census else []
    suspects = [e.cause.routes for e in tracker.entries if e.is_open and not e.cause.searched]
    for routes in (*(() if last.census else tracker.leads), *suspects):
        known = [holding.route for holding in holdings]
        new = (route for route in routes if route in last.holdings and not overlap([route], known))
        holdings += (last.holdings[route] for route in new if last.knows(routes))
    return by_cause(holdings, ledger, clues)


def _as_known(cause: Cause, entries: Sequence[Entry]) -> Cause | None:
    """Growth with no holder may be put down to something already. None if that speaks for it."""
    for entry in entries:
        known = entry.cause
        if known.device != cause.device or entry.status is Status.SETTLED:
            continue
        if cause.row is Row.SLACK and entry.is_being_fixed and known.row is Row.HOLDER:
            return None  # spilled pages come back when they are edited
        if not cause.is_unsearched or entry.status is Status.FIXED:
            continue
        if known.searched or (known.holdings and not entry.is_followed):
            walked = 0 if known.searched else known.total("size")
            retained = max(walked + cause.retained, known.retained)
            return replace(
                known, trend=cause.trend, levels=cause.levels, retained=retained, bound=None
            )
        is_garbage = entry.is_leak or explains(known.retained, cause.trend.gain)
        if (known.row is Row.GARBAGE and is_garbage) or (known.charged and entry.is_leak):
            return None
    return cause


def _with_pointer(cause: Cause, clues: Clues) -> Cause:
    pointer = clues.in_workers if cause.row is Row.WORKERS else None
    pointer = clues.in_native_code if cause.is_native else pointer
    if cause.row is Row.UNEXPLAINED and cause.searched and clues.layer:
        cause = replace(cause, layer=clues.layer[0], layer_note=clues.layer[1])
    if pointer is None:
        return cause
    return replace(cause, pointer=pointer, usage=Usage(pointer.location, pointer.function))


def _for_evidence(verdict: Verdict) -> Iterator[Request]:
    cause = verdict.cause
    if cause.holdings:
        # Holders that gain alike may yet differ in what the source does with them.
        siblings = [route for route in cause.routes if route[:-1] == cause.largest.route[:-1]]
        routes = (cause.largest.route, *siblings[:RECENT])
        yield from (ReadSource(route, cause.phase) for route in routes)
    if cause.row is Row.WORKERS:
        yield LookInWorkers()
    if cause.row is Row.UNEXPLAINED and not cause.spans_fits:
        yield InspectLayers(cause.phase is not Phase.VALIDATION, now=cause.searched > 0)
    if cause.is_native:
        trend, progress = cause.trend, verdict.progress
        per_epoch = trend.per_epoch(progress) or trend.per_rise
        steps = trend.end.trained - trend.start.trained
        batches = trend.end.step - trend.start.step - steps
        per_batch = trend.gain / max(1, batches if cause.phase is Phase.VALIDATION else steps)
        yield ExplainNative(cause.phase, cause.device, per_batch, per_epoch)


def _awaits_search(verdict: Verdict, ledger: Ledger, clues: Clues, known: Entry | None) -> bool:
    """It begins two rises ahead of the verdict, since it takes up to three walks."""
    cause, patience = verdict.cause, ledger.rules.patience
    if not cause.is_unsearched or cause.bound or not clues.can_search:
        return False
    if known and (known.is_leak or known.ignored):
        return False
    tries = [o.heap.has_libraries for o in ledger.since(cause.trend.start) if o.heap]
    is_near = round(verdict.proof * patience) + SUSPICION >= patience
    return (is_near or verdict.status is Status.CONFIRMED) and len(tries) < SUSPICION + TRUST


def _searches(cause: Cause, ledger: Ledger) -> Iterator[Request]:
    """One for each rise. Old garbage is the usual cause, and takes a tenth of the time to find."""
    last, searches = ledger.last, [o for o in ledger.since(cause.trend.start) if o.heap]
    if searches and searches[-1].at.serial >= cause.trend.end.serial:
        return
    if last.census and (searches or last.census.has_old_garbage):
        yield SearchHeap(libraries=True, since=cause.trend.start.serial)
    else:
        yield WalkOwners(garbage=True, old_garbage=not searches)
