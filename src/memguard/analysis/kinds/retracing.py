"""A ``tf.function``, ``jax.jit`` or ``torch.compile`` keeps compiling."""

from __future__ import annotations

from memguard.analysis.evidence import Cause
from memguard.analysis.kinds import phrases
from memguard.records import Kind
from memguard.records.units import counted

KIND = Kind.RETRACING
_COMPILERS = ("jax._src.", "torch._dynamo.", "torch._inductor.", "torch.fx.")


def fits(cause: Cause) -> bool:
    if _is_compilers_cache(cause):
        return True
    traces = cause.total("traces")
    return traces > 0 and not cause.total("models") and 2 * traces >= cause.total("units")


def evidence(cause: Cause) -> str:
    if _is_compilers_cache(cause):
        return phrases.with_duration("in the compiler's own caches", cause)
    return phrases.with_duration(f"in {counted(cause.total('traces'), 'trace')}", cause)


def remedy(cause: Cause) -> str:
    if _is_compilers_cache(cause):
        return "each new function or model is compiled afresh: build it once, outside the loop"
    return (
        "each new Python argument or input shape compiles another copy: see which of them "
        "changes between calls, then pass that number as a tensor or fix that shape"
    )


def _is_compilers_cache(cause: Cause) -> bool:
    """Between fits the same caches hold earlier models, which is another kind."""
    roots = [route[0] for route in cause.routes]
    return not cause.spans_fits and any(root.startswith(_COMPILERS) for root in roots)
