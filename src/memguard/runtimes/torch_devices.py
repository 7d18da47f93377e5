"""torch's allocators for devices and for pinned memory. No question here gives a card a context."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from memguard.records.units import MIB
from memguard.runtimes.base import DeviceCounters, DeviceReader, PinnedMemory

_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"  # first wins
_MPS_RATIO = 1.7  # torch's default for PYTORCH_MPS_HIGH_WATERMARK_RATIO


def readers() -> Iterator[DeviceReader]:
    for kind, backend in _started_backends():
        for index in range(backend.device_count()):
            yield f"{kind}:{index}", partial(_counters_of, kind, backend, index)
    if _mps_started():
        yield "mps:0", _mps_counters


def release_cache() -> None:
    for _, backend in _started_backends():
        backend.empty_cache()
    if _mps_started():
        torch.mps.empty_cache()


def pinned_memory() -> PinnedMemory:
    """Nothing before torch 2.7, or before the program has started CUDA."""
    try:
        stats = torch.cuda.host_memory_stats_as_nested_dict()
    except (AttributeError, RuntimeError):
        return PinnedMemory()
    # ``allocated_bytes`` meant the blocks in use at first, and later all of them.
    names = ("active", "allocated") if "active_bytes" in stats else ("allocated", "reserved")
    in_use, owned = (int(stats.get(f"{name}_bytes", {}).get("current", 0)) for name in names)
    return PinnedMemory(in_use, max(0, owned - in_use))


def pinned_block(size: int) -> int:
    """The block in which the allocator of pinned memory puts so many bytes."""
    limits = map(_settings().get, ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"))
    most = min((int(limit) * MIB for limit in limits if limit), default=math.inf)
    return 1 << (size - 1).bit_length() if size <= most else size


def _counters_of(kind: str, backend: Any, index: int) -> DeviceCounters | None:
    nested = getattr(backend, "memory_stats_as_nested_dict", None)  # flattening takes 0.2 ms
    stats = (nested or backend.memory_stats)(index)

    def stat(name: str, which: str = "current") -> int:
        if nested:
            return int(stats.get(name, {}).get("all", {}).get(which, 0))
        return int(stats.get(f"{name}.all.{which}", 0))

    # A collective or another library may use a card on which torch has never allocated.
    has_context = getattr(torch._C, f"_{kind}_hasPrimaryContext", lambda _: False)
    if not (stat("reserved_bytes", "peak") or has_context(index)):
        return None
    capacity, uuid = _identity(backend, index)
    # Not every version and allocator can say, and some select the device that is asked about.
    # ``set_device`` would be no way back: it gives an unused card a context.
    with suppress(AttributeError, RuntimeError), backend.device(index):
        capacity = capacity and int(capacity * backend.get_per_process_memory_fraction(index))
    pools = stats.get("reserved_bytes_by_private_pools", {}).values()
    counts_splits = _counts_splits(backend)
    return DeviceCounters(
        stat("allocated_bytes"),
        stat("reserved_bytes"),
        stat("allocated_bytes", "peak"),
        capacity,
        uuid,
        split=stat("inactive_split_bytes") if counts_splits else None,
        private=sum(pool["all"]["current"] for pool in pools),
        runs_trials=kind == "cuda" and bool(torch.backends.cudnn.benchmark),
        setting=_expandable_segments() if counts_splits and kind == "cuda" else "",
    )


def _counts_splits(backend: Any) -> bool:
    """Expandable segments and ``cudaMallocAsync`` leave that counter at zero."""
    name = "native"
    with suppress(AttributeError):
        name = backend.get_allocator_backend()
    return name == "native" and _settings().get("expandable_segments") != "True"


def _expandable_segments() -> str:
    """With what the variable holds already, which would be lost otherwise."""
    kept = (f"{key}:{value}" for key, value in _settings().items() if key != "expandable_segments")
    return f"{_variable()}={','.join([*kept, 'expandable_segments:True'])}"


def _variable() -> str:
    return next(filter(os.environ.get, _VARIABLES), _VARIABLES[0])


def _settings() -> Mapping[str, str]:
    """A recent torch knows the last that it took. If none, the variable was set too late."""
    given = os.environ.get(_variable(), "")
    last = getattr(torch._C, "_accelerator_getAllocatorSettings", lambda: given)()
    return _parsed(f"{given},{last}" if last else "")


@cache
def _parsed(text: str) -> Mapping[str, str]:
    """A list, as in ``[256:1,512:2]``, is cut up too, and comes out whole when it is joined."""
    pairs = (item.partition(":") for item in text.replace(" ", "").split(",") if item)
    return {key: value for key, _, value in pairs}


def _mps_counters() -> DeviceCounters:
    """A ratio of 0 lifts the limit. torch cannot be asked for a fraction that the program set."""
    recommended = getattr(torch.mps, "recommended_max_memory", lambda: 0)()
    ratio = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO") or _MPS_RATIO)
    in_use, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    return DeviceCounters(in_use, reserved, 0, int(ratio * recommended) or None)


def _started_backends() -> Iterator[tuple[str, Any]]:
    """Device modules that the program has initialised. Asking the others would start them."""
    for kind in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        backend = vars(torch).get(kind)
        offers = all(hasattr(backend, name) for name in ("is_initialized", "memory_stats"))
        if backend is not None and offers and backend.is_initialized():
            yield kind, backend


@cache
def _mps_started() -> bool:
    return sys.platform == "darwin" and bool(torch.backends.mps.is_available())


def _identity(backend: Any, index: int) -> tuple[int | None, str | None]:
    if not hasattr(backend, "get_device_properties"):
        return None, None
    properties = backend.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)
    return getattr(properties, "total_memory", None), None if uuid is None else str(uuid)
