"""A kept tensor holds an autograd graph, if only until the epoch ends."""

from __future__ import annotations

from memguard.analysis.evidence import Cause
from memguard.analysis.kinds import by_field, phrases
from memguard.records import Kind, Phase
from memguard.records.units import counted

KIND = Kind.GRAPH_RETAINED


def fits(cause: Cause) -> bool:
    if cause.orphans:
        return cause.orphans.gradient_graphs > 0
    if phrases.is_mostly_data(cause):
        return False
    return cause.has_graph and not cause.keeps_earlier_models


def evidence(cause: Cause) -> str:
    if cause.orphans:
        return phrases.orphans(cause, "their own gradients hold")
    what = f"in the autograd graph behind {counted(cause.total('tensors'), 'tensor')}"
    if cause.grows:
        return phrases.with_duration(what, cause)
    return what if cause.phase is Phase.OUTSIDE else f"{what}, until the epoch ends"


def remedy(cause: Cause) -> str:
    if cause.orphans:
        return (
            "backward(create_graph=True) ties each parameter to its own .grad: use "
            "torch.autograd.grad, or call zero_grad(set_to_none=True) after the last step"
        )
    if known := phrases.known_remedy(cause):
        return known
    if in_a_field := by_field.for_graphs(cause.largest, cause.usage):
        return in_a_field
    if cause.phase is Phase.OUTSIDE:
        return "store value.detach(), or compute it under torch.no_grad()"
    if cause.phase is Phase.VALIDATION:
        return "run this pass under torch.no_grad(), or store value.detach() or value.item()"
    return "store value.detach(), or value.item() for a number"
