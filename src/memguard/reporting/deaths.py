"""Words for a death by memory, and the verdict on a process that was killed."""

from __future__ import annotations

from collections.abc import Sequence

from memguard.analysis.thresholds import LEEWAY, SUSPICION
from memguard.records import HOST, Death, DeathCause, Phase, Sample, Summary, Tensor
from memguard.records.units import format_bytes, format_shape
from memguard.reporting import wording
from memguard.reporting.wording import Row


def title(death: Death) -> str:
    probably = "" if death.is_certain else "probably "
    place = wording.with_rank(death.device, death.rank)
    return f"{probably}out of memory on {place}: {death.headline}"


def rows(death: Death) -> list[Row]:
    line = death.location and wording.line_of(death.location)
    inside = (name and f"in {name}" for name in (death.function, death.module))
    when = "" if death.phase == Phase.OUTSIDE else wording.when(death)
    found = [
        ("where", ", ".join(filter(None, (line, *inside, death.activity, when)))),
        ("asked" if death.requested_bytes else "limit", _room(death)),
        ("batch", death.batch),
        ("holds", ", ".join(f"{format_bytes(part.bytes)} {part.place}" for part in death.holds)),
        *(("largest", _tensor(each)) for each in death.largest),
        *(("help", wording.with_short_paths(advice)) for advice in death.help),
    ]
    return [row for row in found if row[1]]


def of_a_kill(summary: Summary, samples: Sequence[Sample]) -> Death | None:
    """Anyone may kill a process, so it is a death only if the limit was within reach."""
    limits = [s.memory[HOST].limit for s in samples[-SUSPICION:] if HOST in s.memory]
    if not limits or (last := limits[-1]) is None:
        return None
    rise = last.used - (limits[0] or last).used
    if last.headroom > max(LEEWAY * last.total, rise):
        return None
    help_ = ["look for one large allocation: a long batch, a load, or a copy of the state"]
    if summary.phase != Phase.OUTSIDE:
        help_.append("if there is none, the step itself is too large: halve the batch size")
    return summary.if_killed or Death(
        DeathCause.STEP,
        help=help_,
        headline="memory rose to the limit between two readings",
        rank=summary.rank,
        phase=summary.phase,
        task=summary.task,
        time=samples[-1].time,
        limit=last,
        is_certain=False,
    )


def _room(death: Death) -> str:
    asked = format_bytes(death.requested_bytes) if death.requested_bytes else ""
    if (limit := death.limit) is None:
        return asked
    free = f"{format_bytes(limit.headroom)} free of {format_bytes(limit.total)} ({limit.source})"
    if (death.requested_bytes or 0) > limit.headroom:
        return f"{asked}, with {free}"
    return f"{asked}; after the error, {free}" if asked else free  # it freed that call's tensors


def _tensor(tensor: Tensor) -> str:
    times = f"{tensor.count:,} x " if tensor.count > 1 else ""
    holder = f"saved for backward by {tensor.holder}" if tensor.is_saved else tensor.holder
    size = format_bytes(tensor.bytes * tensor.count)
    return f"{holder}: {times}{format_shape(tensor.shape)} {tensor.dtype}, {size}"
