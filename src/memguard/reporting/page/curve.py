"""A holder's size over time, as SVG coordinates: it needs no script, so notebooks show it too."""

from __future__ import annotations

from typing import NamedTuple

from memguard.records import Finding


class Curve(NamedTuple):
    """Coordinates run from 0 to 100, with y pointing down."""

    points: str
    fixes: list[float]
    highest: int
    seconds: float


def curve(finding: Finding) -> Curve | None:
    if len(finding.curve) < 2:
        return None
    start = finding.curve[0][0]
    seconds = finding.curve[-1][0] - start
    highest = max(size for _, size in finding.curve)
    if seconds <= 0 or highest <= 0:
        return None

    def x(time: float) -> float:
        return round(100 * (time - start) / seconds, 2)

    points = " ".join(f"{x(time)},{100 - 100 * size / highest:.2f}" for time, size in finding.curve)
    fixes = [x(fix.time) for fix in finding.fixes if fix.applied and 0 <= x(fix.time) <= 100]
    return Curve(points, fixes, highest, seconds)
