"""Memory is dead but waits for the cyclic collector."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.records import Kind, Phase
from memguard.records.units import counted

KIND = Kind.CYCLE_GARBAGE


def fits(cause: Cause) -> bool:
    return cause.row is Row.GARBAGE


def evidence(cause: Cause) -> str:
    assert cause.garbage is not None
    among = f", among them {', '.join(cause.garbage.types)}" if cause.garbage.types else ""
    return f"in {counted(cause.garbage.objects, 'unreachable object')}{among}"


def remedy(cause: Cause) -> str:
    if cause.phase is Phase.BETWEEN_FITS:
        return (
            "finished models sit in reference cycles: drop them and call gc.collect() between fits"
        )
    if cause.garbage and cause.garbage.models:
        return "models or graphs are built again and again: build them once, outside the loop"
    if not (cause.garbage and any(name.endswith("Backward") for name in cause.garbage.types)):
        return "break the reference cycle, or call gc.collect() now and then"
    return (
        "break the reference cycle; in an autograd Function, "
        "keep outputs with ctx.save_for_backward, not as attributes of ctx"
    )
