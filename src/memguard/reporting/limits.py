"""Words for a limit that is near, and for one that was reached."""

from __future__ import annotations

from memguard.interpreter.deaths import Death
from memguard.records.observations import Gauge
from memguard.records.units import format_bytes


def running_out(gauge: Gauge, transient: int) -> str:
    limit = gauge.limit
    is_notable = 2 * transient > limit.headroom
    step = f"; a step needs {format_bytes(transient)} more for a moment" if is_notable else ""
    return f"{gauge.device} memory is running out: {_usage(gauge)} is used, and rising{step}"


def over_the_limit(gauge: Gauge) -> str:
    return f"{gauge.device} memory is already over its limit: {_usage(gauge)} is used"


def cause_of_death(death: Death, gauge: Gauge | None, kept: int | None) -> str:
    """``kept`` is the gain of what stays between steps, if that was the cause."""
    if gauge is None:
        return f"out of {death.value}"
    if kept is not None:
        cause = f"kept memory, which grew by {format_bytes(kept)} to {_usage(gauge)}"
    elif death is Death.SHARED:
        cause = f"the workers' batches: enlarge {gauge.limit.source}, or use fewer workers"
    else:
        cause = (
            f"one step that did not fit, and not growth: only {_usage(gauge)} "
            "was kept between steps"
        )
    return f"out of {death.value}; the cause was {cause}"


def _usage(gauge: Gauge) -> str:
    limit = gauge.limit
    return f"{format_bytes(limit.used)} of {format_bytes(limit.total)} ({limit.source})"
