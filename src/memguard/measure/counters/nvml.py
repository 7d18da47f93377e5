"""How full a GPU is, by the driver's count, which covers every process that uses it.

NVML creates no CUDA context. It ignores ``CUDA_VISIBLE_DEVICES`` and may order devices unlike
CUDA, so a device is found by its UUID and never by a framework's index.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

from memguard.records import Limit


def device_limit(uuid: str) -> Limit | None:
    """The memory of the GPU or MIG instance with this UUID, if the driver knows it."""
    handle = _handle(uuid)
    if handle is None:
        return None
    nvml = _nvml()
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError:  # a MIG parent, memory shared with the host, or a lost GPU
        return None
    # Unlike ``used``, this counts the driver's own reserve in every version of the call.
    return Limit("device", memory.total, memory.total - memory.free)


def processes(uuid: str) -> dict[int, int]:
    """Bytes by process id, as far as the driver says. On Windows it gives no sizes."""
    handle, sizes = _handle(uuid), {}
    for sort in ("Graphics", "Compute") if handle is not None else ():
        with suppress(_nvml().NVMLError):
            listed = getattr(_nvml(), f"nvmlDeviceGet{sort}RunningProcesses")(handle)
            sizes.update({each.pid: each.usedGpuMemory for each in listed if each.usedGpuMemory})
    return sizes


def driver_version() -> str | None:
    if (nvml := _nvml()) is not None:
        with suppress(nvml.NVMLError):
            return str(nvml.nvmlSystemGetDriverVersion())
    return None


@cache
def _handle(uuid: str) -> Any:
    nvml = _nvml()
    if nvml is None:
        return None
    # torch leaves the prefix out, so a bare UUID may be of either sort.
    for prefix in ("",) if uuid.startswith(("GPU-", "MIG-")) else ("GPU-", "MIG-"):
        with suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
    return None


@cache
def _nvml() -> Any:
    """The initialised module, or ``None`` with no driver. It stays up until the process ends."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
