"""A leak that nothing in the process can free, under a real limit. Its arguments are in JSON."""

import ctypes
import json
import os
import resource
import sys

import psutil

JOB = json.loads(sys.argv[1])
_calls = ctypes.c_int()  # a restart would put a plain number back, and the limit be set only once


def leak():
    """4 MiB a call, with room for about 60. Only the environment may differ between two runs."""
    _calls.value += 1
    if not os.environ.get("LEAKY"):
        return
    if _calls.value == 2:
        room = int(os.environ.get("ROOM") or JOB.get("room", 280))
        most = psutil.Process().memory_info().data + room * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
    if not JOB.get("leaks", True):
        return
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    if not (address := malloc(4 * 2**20)):
        raise MemoryError
    ctypes.memset(address, 1, 4 * 2**20)
