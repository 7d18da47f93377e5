"""A ``tf.function``, ``jax.jit`` or ``torch.compile`` keeps compiling."""

from __future__ import annotations

from memguard.analysis.cause import Cause
from memguard.analysis.kinds import phrases
from memguard.records import Kind
from memguard.units import counted

KIND = Kind.RETRACING


def fits(cause: Cause) -> bool:
    traces = cause.total("traces")
    return traces > 0 and not cause.total("models") and 2 * traces >= cause.total("units")


def evidence(cause: Cause) -> str:
    return phrases.with_duration(f"in {counted(cause.total('traces'), 'trace')}", cause)


def remedy(cause: Cause) -> str:
    return (
        "each new Python argument or input shape compiles another copy: "
        "pass numbers as tensors, and pad batches to a few fixed shapes"
    )


def hints(cause: Cause) -> dict[str, str]:
    return {}
