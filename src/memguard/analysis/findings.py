"""An entry of the tracker, in the words of the report."""

from __future__ import annotations

import math
from dataclasses import replace

from memguard.analysis import kinds
from memguard.analysis.entry import Entry
from memguard.records import Finding, Status
from memguard.records.units import format_bytes


def finding_of(entry: Entry, rank: int = 0, fix_hints: tuple[str, ...] = ()) -> Finding:
    cause, kind, forecast = entry.cause, kinds.of(entry.cause), entry.forecast
    unit, rate, bound = cause.trend.window.unit, cause.trend.rate * cause.trend.window.per_unit, ""
    if entry.per_epoch and cause.grows:
        unit, rate = "epoch", entry.per_epoch
    if entry.status is Status.BOUNDED and not cause.to_come:  # it is full
        rate = 0
    if forecast and rate:
        forecast = replace(forecast, left=forecast.left * cause.trend.rate / rate)
    if cause.bound and entry.status is not Status.SETTLED:
        size = cause.bound.size
        bound = cause.bound.words
        if size is not None and size < math.inf:
            bound += f", about {format_bytes(size)}"
            if entry.status is not Status.BOUNDED:  # it lies beyond the limit, or is not believed
                is_beyond = forecast is not None and cause.to_come > forecast.limit.headroom
                bound = f"{bound}, but the limit comes first" if is_beyond else ""
    return Finding(
        kind=kind.KIND,
        status=entry.status,
        phase=kinds.phase_of(cause),
        holder=cause.holder,
        location=cause.usage.location,
        device=cause.device,
        rank=rank,
        retained_bytes=cause.retained,
        growth_bytes=round(rate),
        growth_per=unit,
        help=kind.remedy(cause),
        fixes=entry.fixes,
        function=cause.usage.function,
        evidence=kind.evidence(cause),
        fix_hints=fix_hints,
        forecast=forecast,
        curve=entry.curve,
        bound=bound,
    )
