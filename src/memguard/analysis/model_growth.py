"""Growth of the model in training itself: parts that are added, and never removed."""

from __future__ import annotations

from dataclasses import replace

from memguard.analysis.growing_holders import Grower, find_growers
from memguard.analysis.thresholds import Thresholds
from memguard.analysis.views import View
from memguard.observations import Census, Clues


def growing_parts(view: View, rules: Thresholds, clues: Clues) -> list[Grower]:
    """Each with its share of the optimizer's new state. That alone is only unfreezing."""
    latest = view.walked[-1][1]
    if not latest.model_parts:
        return []
    walked = [
        (observation, replace(census, holdings=census.model_parts))
        for observation, census in view.walked
        if census.model == latest.model and census.model_parts
    ]
    growers = find_growers(view, walked, rules, clues.phases)
    gains = [_state(census) - _state(walked[0][1]) for _, census in walked]
    return [
        replace(
            grower,
            sizes=tuple(
                point._replace(level=point.level + max(0, gain) / len(growers))
                for point, gain in zip(grower.sizes, gains, strict=True)
            ),
        )
        for grower in growers
    ]


def _state(census: Census) -> int:
    return sum(parts.optimizer_state for parts in census.breakdown.values())
