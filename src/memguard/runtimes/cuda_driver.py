"""Which card has which number, for the frameworks that give no UUID."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from uuid import UUID


@cache
def uuid_of(ordinal: int) -> str | None:
    """The driver has applied ``CUDA_VISIBLE_DEVICES``. These calls need no context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)  # only if the framework has it
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuDeviceGet(ctypes.byref(device), ordinal)
        failed = failed or driver.cuDeviceGetUuid_v2(uuid, device)  # this one knows MIG instances
    except (OSError, AttributeError):
        return None
    return None if failed else str(UUID(bytes=uuid.raw))
