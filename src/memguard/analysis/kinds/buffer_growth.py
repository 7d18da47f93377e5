"""A module buffer grows, or chains the autograd graph."""

from __future__ import annotations

from memguard.analysis.evidence import Cause
from memguard.analysis.kinds import phrases
from memguard.records import Kind
from memguard.records.units import counted

KIND = Kind.BUFFER_GROWTH


def fits(cause: Cause) -> bool:
    return any(holding.buffer for holding in cause.holdings)


def evidence(cause: Cause) -> str:
    buffers = counted(len(cause.holdings), "buffer")
    what = f"in the autograd graph behind {buffers}" if cause.has_graph else f"in {buffers}"
    return phrases.with_duration(what, cause)


def remedy(cause: Cause) -> str:
    if cause.has_graph:
        return "update the buffer under torch.no_grad(), or from detached values"
    return "give the buffer a fixed size and write into it, or keep only its newest rows"
