"""The last batch is no larger than the others, yet raises the peak sharply."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.records import Kind, Phase
from memguard.records.observations import Batch
from memguard.records.units import format_bytes

KIND = Kind.BATCH_SPIKE


def fits(cause: Cause) -> bool:
    return cause.row is Row.SPIKE


def evidence(cause: Cause) -> str:
    assert cause.batches is not None
    last, usual = cause.batches.last, cause.batches.usual
    return (
        f"for a moment: the last batch{_shapes(last)} peaks at +{format_bytes(last.rise)}, "
        f"a usual one{_shapes(usual)} at +{format_bytes(usual.rise)}"
    )


def remedy(cause: Cause) -> str:
    if cause.phase is Phase.TRAIN:
        change = "drop it (drop_last=True, drop_remainder=True) or pad it"
    else:
        change = "pad it, or choose a batch size that divides the data"
    return f"for its odd shape the library picks a kernel that needs more: {change}"


def _shapes(batch: Batch) -> str:
    return "".join(f" {list(shape)}" for shape in batch.shapes)
