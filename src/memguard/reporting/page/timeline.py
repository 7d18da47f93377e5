"""What the charts show: one panel for each device of each rank. ``charts.js`` draws them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from memguard.records import HOST, Death, Finding, Forecast, Sample, Status, Summary
from memguard.reporting.series import SampleSeries
from memguard.reporting.wording import SHARES, is_leak

_POINTS_PER_PAGE = 30_000
_POINTS_PER_PANEL = range(100, 2001)

Panel = dict[str, Any]


def panels(
    samples: Sequence[Sample], summaries: Sequence[Summary], death: Death | None
) -> list[Panel]:
    """Those with a leak come first. Times are seconds since the run's first sample."""
    places: dict[tuple[int, str], list[Sample]] = {}
    for sample in samples:
        for device in sample.memory:
            places.setdefault((sample.rank, device), []).append(sample)
    share = _POINTS_PER_PAGE // max(1, len(places))
    capacity = min(max(share, _POINTS_PER_PANEL[0]), _POINTS_PER_PANEL[-1])
    drawn = []
    for (rank, device), own in sorted(places.items()):
        findings = [
            f for s in summaries if s.rank == rank for f in s.findings if f.device == device
        ]
        thinned = list(SampleSeries(own, capacity=capacity))
        panel = _panel(device, thinned, findings, samples[0].time)
        resumes = (s.resumed_at for s in summaries if s.rank == rank and s.resumed_at)
        panel["restarts"] = [at - samples[0].time for at in resumes]
        has_died = death is not None and (death.rank, death.device) == (rank, device)
        panel["death"] = own[-1].time - samples[0].time if has_died else None
        panel["account"] = _account(device, own, samples[0].time)
        drawn.append(panel)
    return sorted(drawn, key=lambda panel: (panel["death"] is None, not panel["leaks"]))


def _panel(device: str, samples: list[Sample], findings: list[Finding], start: float) -> Panel:
    memory = [sample.memory[device] for sample in samples]
    limits = [each.limit for each in memory if each.limit]
    several_fits = samples[0].fit != samples[-1].fit
    return {
        "rank": samples[0].rank,
        "device": device,
        "leaks": any(map(is_leak, findings)),
        "time": [round(sample.time - start, 3) for sample in samples],
        "moment": [_moment(sample, several_fits) for sample in samples],
        "inUse": [each.in_use for each in memory],
        "resident": [each.resident for each in memory],
        "residentName": "resident" if device == HOST else "reserved",
        "workers": [sample.workers if device == HOST else None for sample in samples],
        "phases": _phases(samples, start),
        "fixes": _fixes(findings, start),
        "limit": vars(limits[-1]) if limits else None,
        "forecast": _nearest_forecast(findings, start),
    }


def _account(device: str, samples: list[Sample], start: float) -> dict[str, Any]:
    """The breakdown at each walk, for stacking."""
    walks = [(s.time - start, vars(s.breakdown[device])) for s in samples if device in s.breakdown]
    rows = (
        {"key": key, "name": name, "sizes": [parts[key] for _, parts in walks]}
        for key, name in (list(SHARES.items())[-1], *list(SHARES.items())[:-1])
    )
    return {"time": [round(at, 3) for at, _ in walks], "rows": [r for r in rows if any(r["sizes"])]}


def _moment(sample: Sample, several_fits: bool) -> str:
    fit = f"fit {sample.fit:,}, " if several_fits else ""
    return f"{fit}epoch {sample.epoch:,}, step {sample.step:,}, {sample.phase}"


def _phases(samples: list[Sample], start: float) -> dict[str, list[tuple[float, float]]]:
    spans: dict[str, list[tuple[float, float]]] = {}
    for before, sample in pairwise(samples):
        # Across epochs that were thinned away there is no telling which phase ran when.
        begin = before.time if sample.epoch - before.epoch <= 1 else sample.time
        span = (round(begin - start, 3), round(sample.time - start, 3))
        spans.setdefault(str(sample.phase), []).append(span)
    return spans


def _fixes(findings: list[Finding], start: float) -> list[dict[str, Any]]:
    first_applied: dict[str, float] = {}
    for fix in sorted((fix for f in findings for fix in f.fixes), key=lambda fix: fix.time):
        if fix.applied and fix.time >= start:
            first_applied.setdefault(fix.name, fix.time - start)
    return [{"name": name, "time": time} for name, time in first_applied.items()]


def _nearest_forecast(findings: list[Finding], start: float) -> dict[str, Any] | None:
    growing = [(f.forecast, f) for f in findings if f.forecast and f.status == Status.CONFIRMED]
    if not growing:
        return None
    forecast, finding = min(growing, key=lambda pair: pair[0].made_at + pair[0].seconds)
    made_at = forecast.made_at - start
    end = _seconds_to_planned_end(forecast) if finding.growth_per == "epoch" else None
    return {
        "limit": vars(forecast.limit),
        "from": made_at,
        "reached": made_at + forecast.seconds,
        "plannedEnd": None if end is None else made_at + end,
    }


def _seconds_to_planned_end(forecast: Forecast) -> float | None:
    if forecast.epoch is None or forecast.planned_epochs is None or forecast.left <= 0:
        return None
    epochs_done = forecast.epoch - forecast.left
    return max(0, forecast.planned_epochs - epochs_done) * forecast.seconds / forecast.left
