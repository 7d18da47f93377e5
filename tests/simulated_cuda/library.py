"""Builds ``device.cpp`` against the installed torch, and loads it, without importing torch."""

import ctypes
import hashlib
import shutil
import subprocess
import sys
from ctypes import c_double, c_int, c_int64, c_void_p
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

TORCH_RELEASE = "2.13"  # the C++ interfaces and the private names used here change between releases

_SOURCES = Path(__file__).parent
_BUILDS = _SOURCES.parents[1] / "build" / "simulated_cuda"


class Gauge(ctypes.Structure):
    _fields_ = (("current", c_int64), ("peak", c_int64))


class Statistics(ctypes.Structure):
    _fields_ = (
        ("allocated", Gauge),
        ("reserved", Gauge),
        ("inactive_split", Gauge),
        ("retries", c_int64),
        ("failures", c_int64),
    )


class Device:
    """An argument that is a card's index. The C functions do not check its range."""

    count = 0

    @classmethod
    def from_param(cls, index):
        if not 0 <= index < cls.count:
            raise ValueError("invalid device ordinal")
        return c_int(index)


_SIGNATURES = {  # name: (result, arguments)
    "add_card": (None, []),
    "set_generator": (None, [Device, c_void_p]),
    "get_device": (c_int, []),
    "set_device": (None, [Device]),
    "get_capacity": (c_int64, [Device]),
    "set_capacity": (None, [Device, c_int64]),
    "get_fraction": (c_double, [Device]),
    "set_fraction": (None, [Device, c_double]),
    "get_statistics": (Statistics, [Device]),
    "reset_peaks": (None, [Device]),
    "reset_counts": (None, [Device]),
    "empty_cache": (None, []),
}


def obstacle():
    """Why the device cannot be simulated here, or None if it can."""
    if find_spec("torch") is None:
        return "torch is not installed"
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if any((_torch_folder() / "lib" / f"libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip")):
        return "the simulated device needs the CPU build of torch"
    if not version("torch").startswith(f"{TORCH_RELEASE}."):
        return f"the simulated device needs torch {TORCH_RELEASE}"
    if shutil.which("g++") is None:
        return "the simulated device needs g++"
    return None


def load(cards):
    # PyDLL keeps the GIL, as torch's own bindings do while they read the allocator's counters.
    library = ctypes.PyDLL(str(_build()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    for _ in range(cards):
        library.add_card()
    Device.count = cards
    return library


def _torch_folder():
    return Path(find_spec("torch").origin).parent


def _build():
    import fcntl  # Windows has none, and must still be able to ask for the obstacle

    command = _compiler_command()
    built = _BUILDS / f"{_digest(command)}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with (_BUILDS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            unfinished = built.with_suffix(".unfinished")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(built)
    return built


def _compiler_command():
    torch = _torch_folder()
    return [
        *("g++", "-std=c++20", "-shared", "-fPIC"),
        *("-isystem", str(torch / "include")),
        str(_SOURCES / "device.cpp"),
        *(f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]


def _digest(command):
    digest = hashlib.sha256(repr([version("torch"), command]).encode())
    for source in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
