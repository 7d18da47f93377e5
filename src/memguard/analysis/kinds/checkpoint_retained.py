"""Saved state outlives the save, or weight copies pile up."""

from __future__ import annotations

from memguard.analysis.evidence import Cause
from memguard.analysis.kinds import phrases
from memguard.analysis.thresholds import TRUST
from memguard.records import Kind, Phase

KIND = Kind.CHECKPOINT_RETAINED


def fits(cause: Cause) -> bool:
    if cause.total("stale"):
        return True
    is_more = cause.keeps_earlier_models or cause.has_graph or phrases.is_optimizer_state(cause)
    if is_more or not cause.holdings:
        return False
    # What has the weights' shapes and is stored at every step is their gradients or updates.
    is_stepwise = cause.entry_rate > TRUST or cause.trend.is_step_by_step
    is_weights = all(holding.weights for holding in cause.holdings)
    is_weights = is_weights and not (is_stepwise and cause.phase is Phase.TRAIN)
    return cause.phase is Phase.CHECKPOINT or is_weights


def evidence(cause: Cause) -> str:
    if not cause.total("stale"):
        return phrases.contents(cause)
    return "in buffers that the model has replaced since the save; the rest is shared with it"


def remedy(cause: Cause) -> str:
    if known := phrases.known_remedy(cause):
        return known
    if cause.grows:
        advice = "keep only the best or the latest copy in memory, and the others on disk"
        return phrases.after_the_field(cause, advice)
    return "let go of the dict once it is saved: del it, or build it inside the call that saves"
