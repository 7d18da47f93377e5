"""JAX arrays, jitted functions and device allocators."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from memguard.interpreter.introspect import class_module, class_name, derives
from memguard.records import HOST
from memguard.runtimes.base import (
    INERT,
    Array,
    Block,
    DeviceCounters,
    DeviceReader,
    Reader,
    Runtime,
    wrapping,
)
from memguard.runtimes.cuda_driver import uuid_of


def _name(device: Any) -> str:
    return HOST if device.platform == "cpu" else f"{device.platform}:{device.id}"


def _blocks(array: Any) -> Iterator[Block]:
    if array.is_deleted():  # donated to a later step, yet it still reports its size
        return
    size = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    for shard, device in enumerate(array.sharding.addressable_devices):
        yield id(array) + (shard << 64), _name(device), size


def _traces(function: Any) -> int:
    return int(function._cache_size()) if hasattr(function, "_cache_size") else 0


# Types that JAX does not export. ``jax.Array`` itself also covers tracers.
_READERS = {
    "ArrayImpl": Reader(array=Array(_blocks, lambda array: tuple(array.shape), overhead=900)),
    "PjitFunction": Reader(traces=_traces, members=wrapping("__wrapped__")),
}


class Jax(Runtime):
    def reader(self, cls: type) -> Reader | None:
        if not class_module(cls).startswith(("jax.", "jaxlib.")):
            return None
        if derives(cls, jax.sharding.Sharding) or derives(cls, jax.Device):
            return INERT
        return _READERS.get(class_name(cls))

    def device_readers(self) -> Iterator[DeviceReader]:
        # Listing devices starts the backend, which takes most of every GPU.
        if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
            for device in jax.local_devices():
                if device.platform != "cpu":
                    yield _name(device), partial(_counters_of, device)


def _counters_of(device: Any) -> DeviceCounters | None:
    if not (stats := device.memory_stats()):
        return None
    known = {name: size for name, size in stats.items() if size > 0}  # 0 and -1 mean unknown
    in_use, capacity = known.get("bytes_in_use", 0), known.get("bytes_limit")
    reserved, split = known.get("pool_bytes"), None
    if largest := known.get("largest_free_block_bytes"):
        reserved = reserved or capacity
        split = max(0, (reserved or 0) - in_use - largest)
    ordinal = getattr(device, "local_hardware_id", None) if device.platform == "gpu" else None
    uuid = None if ordinal is None else uuid_of(ordinal)
    peak = known.get("peak_bytes_in_use", 0)
    return DeviceCounters(in_use, reserved if peak else 0, peak, capacity, uuid, split)


RUNTIME = Jax()
