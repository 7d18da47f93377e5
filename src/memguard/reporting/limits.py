"""Words for a limit that is near."""

from __future__ import annotations

from memguard.records.observations import Gauge, Reading
from memguard.records.units import format_bytes, format_shape


def running_out(gauge: Gauge, transient: int) -> str:
    limit = gauge.limit
    is_notable = 2 * transient > limit.headroom
    step = f"; a step needs {format_bytes(transient)} more for a moment" if is_notable else ""
    return f"{gauge.device} memory is running out: {_usage(gauge)} is used, and rising{step}"


def over_the_limit(gauge: Gauge) -> str:
    return f"{gauge.device} memory is already over its limit: {_usage(gauge)} is used"


def peak_follows_batches(shape: tuple[int, ...], device: str, reading: Reading) -> str:
    words = f"the peak on {device} follows the batch's shape, and was set by {format_shape(shape)}"
    gauges = [gauge for gauge in reading.gauges if gauge.device == device and gauge.is_general]
    if not gauges:
        return words
    gauge = min(gauges, key=lambda each: each.limit.headroom - each.below_peak)
    room, limit = max(0, gauge.limit.headroom - gauge.below_peak), gauge.limit
    return (
        f"{words}, which left {format_bytes(room)} of {format_bytes(limit.total)} ({limit.source})"
    )


def _usage(gauge: Gauge) -> str:
    limit = gauge.limit
    return f"{format_bytes(limit.used)} of {format_bytes(limit.total)} ({limit.source})"
