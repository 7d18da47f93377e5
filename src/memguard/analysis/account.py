"""The all-clear, or else the account: what the total has gained that nothing excuses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Row
from memguard.analysis.garbage import garbage_row
from memguard.analysis.ledger import Ledger
from memguard.analysis.thresholds import SHORT_ROOM, SUSPICION, Rules
from memguard.analysis.timeline import Levels
from memguard.analysis.trend import Point, kept_highs
from memguard.records import HOST, Breakdown, Gain, Status
from memguard.records.observations import Card, Census, Reading


def account_of(
    ledger: Ledger, entries: Sequence[Entry], at_exit: Ledger | None = None
) -> tuple[Gain, ...]:
    """Empty if it is under the floor. What is ignored, settled or within its bound is left out.

    So is unexplained memory that is gone ``at_exit``: the last look met a value in the making.
    """
    suspects = [e.cause for e in entries if e.status is Status.SUSPECTED and not e.ignored]
    gains = [Gain(f"{cause.place} (suspected)", round(cause.trend.gain)) for cause in suspects]
    rows = dict(_beyond_findings(ledger, entries))
    if at_exit:
        left = dict(_beyond_findings(at_exit, entries))[Row.UNEXPLAINED]
        rows[Row.UNEXPLAINED] = min(rows[Row.UNEXPLAINED], left)
    gains += (Gain(row.value, round(size)) for row, size in rows.items())
    gains = sorted((g for g in gains if g.bytes >= ledger.rules.notable), key=lambda g: -g.bytes)
    is_clear = sum(gain.bytes for gain in gains) < SUSPICION * ledger.rules.substantial
    return () if is_clear else tuple(gains)


def breakdown_of(census: Census, reading: Reading, workers: int = 0) -> dict[str, Breakdown]:
    """Each device's rows at one walk. What is left over is the baseline."""
    rows = {}
    for device in reading.memory:
        total, parts = reading.charged(device), census.breakdown.get(device, Breakdown())
        outside = reading.cards.get(device, Card()).outside
        sizes = vars(parts) | {"other_objects": max(0, census.totals.get(device, 0) - parts.total)}
        if device == HOST:
            sizes["other_tensors"] = max(0, parts.other_tensors - census.unwritten)
        else:  # its cache counts against the card's other users
            total = max(total - outside, reading.memory[device].resident)
        named = sum(sizes.values())
        if named > total:  # estimates, or pages that were swapped out
            sizes, named = {name: size * total // named for name, size in sizes.items()}, total
        free = reading.slack.get(HOST, 0) if device == HOST else total - reading.allocated(device)
        sizes["allocator_cache"] = min(free, total - named)
        sizes["baseline"] = total - sum(sizes.values())
        sizes |= {"workers": workers if device == HOST else 0, "outside_allocator": outside}
        rows[device] = Breakdown(**sizes)
    return rows


def _beyond_findings(ledger: Ledger, entries: Sequence[Entry]) -> Iterator[tuple[Row, float]]:
    rules, devices, causes = ledger.rules, ledger.last.reading.memory, [e.cause for e in entries]

    def found(*rows: Row) -> float:
        return sum(cause.retained for cause in causes if cause.row in rows)

    routes = {route for cause in causes for route in cause.routes}
    walks = [(o.at, o.census) for o in ledger.series if o.census]
    held = [(at, sum(c.totals.values()) - c.model_size - c.size_at(routes)) for at, c in walks]
    totals = {device: _still_open(ledger.total(device), rules) for device in devices}
    # What a variable gains may have been another's, and what is freed is no gain.
    yield Row.HOLDER, min(_still_open(held, rules), sum(totals.values()))
    yield Row.WORKERS, _still_open(ledger.workers(), rules) - found(Row.WORKERS)
    outside = sum(_still_open(ledger.outside(device), rules) for device in devices)
    yield Row.OUTSIDE, outside - found(Row.OUTSIDE)
    slack = sum(min(_still_open(ledger.slack(d), rules), totals[d]) for d in devices)
    peaks = sum(cause.retained for cause in causes if cause.bound and not cause.grows)
    yield Row.SLACK, slack - found(Row.SLACK) - peaks

    rests = {device: _still_open(ledger.unexplained(device), rules) for device in devices}
    rests[HOST] = max(
        rests[HOST], min(_still_open(ledger.unexplained_pages(), rules), totals[HOST])
    )
    hidden = sum(c.retained - c.total("size") * (not c.searched) for c in causes if c.charged)
    garbage = max([found(Row.GARBAGE), *(size for _, size in garbage_row(ledger)[-1:])])
    yield (
        Row.UNEXPLAINED,
        sum(rests.values()) - hidden - garbage - found(Row.UNEXPLAINED, Row.ORPHANS),
    )


def _still_open(levels: Levels, rules: Rules) -> float:
    """A row's gain after warm-up, unless it has settled.

    Warm-up ends at the first boundary, if that leaves half of the run. A row has settled once it
    has been level for longer than between its rises, and for a quarter of the run.
    """
    levels = [(at, level) for at, level in levels if at.is_warm]
    ends = [(at, level) for at, level in levels if at.is_boundary]
    if ends[1:] and SUSPICION * ends[0][0].step <= ends[-1][0].step:
        levels = ends
    points = [Point(at.step, level, at) for at, level in levels]
    if len(highs := kept_highs(points, rules.resident_floor)) < 2:
        return 0
    waits = [later.position - earlier.position for earlier, later in pairwise(highs[1:])]
    longest = max([(points[-1].position - points[0].position) / SHORT_ROOM, *waits])
    has_settled = points[-1].position - highs[-1].position > longest
    return 0 if has_settled else max(0, points[-1].level - points[0].level)
