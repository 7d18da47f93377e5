"""Room in which to explain a failed allocation, when an rlimit has left none."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from memguard.records.units import MIB

SIZE = 12 * MIB
_LEAST_ROOM = 16 * SIZE  # a program with less would miss it

# Never written to, so it is no page of any other limit.
_ballast: list[mmap.mmap] = []


def set_aside(headroom: float) -> None:
    if sys.platform == "linux" and not _ballast and headroom >= _LEAST_ROOM:
        with suppress(OSError):
            _ballast.append(mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE))


def release() -> int:
    """Returns the bytes that this adds to an rlimit's room. It allocates nothing."""
    size = SIZE if _ballast else 0
    _ballast.clear()
    return size


@contextmanager
def limits_lifted() -> Iterator[None]:
    """Up to the hard ones."""
    if sys.platform != "linux":
        yield
        return
    import resource

    limits = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)}
    try:
        for kind, (_, hard) in limits.items():
            resource.setrlimit(kind, (hard, hard))
        yield
    finally:
        for kind, both in limits.items():
            resource.setrlimit(kind, both)
