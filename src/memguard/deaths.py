"""Telling the errors of a run that is out of memory from all others."""

from __future__ import annotations

from enum import Enum


class Death(Enum):
    """Which memory ran out. The value completes "out of"."""

    HOST = "memory"
    DEVICE = "device memory"
    SHARED = "shared memory"
    WORKER = "memory, it seems: a loader worker was killed"


# Each library has its own exception, and some only say so in words. The first match counts.
_SIGNS = (
    (Death.SHARED, ("shared memory", "no space left")),
    (Death.SHARED, ("unable to allocate shared memory",)),
    (Death.SHARED, ("out of shared memory",)),
    (Death.SHARED, ("insufficient shared memory",)),
    (Death.SHARED, ("unable to write to file </torch_",)),
    (Death.SHARED, ("dataloader worker", "bus error")),
    (Death.WORKER, ("dataloader worker", "killed by signal: killed")),
    (Death.DEVICE, ("blas_status_alloc_failed",)),
    (Death.DEVICE, ("cudnn_status", "alloc")),
    (Death.HOST, ("t allocate memory",)),
    (Death.HOST, ("not enough memory",)),
    (Death.HOST, ("bad_alloc",)),
    (Death.DEVICE, ("out of memory",)),
    (Death.DEVICE, ("resource_exhausted",)),
)
_LONGEST_CHAIN = 8


def death_of(error: BaseException) -> Death | None:
    """Also from its causes: a loader says only that a worker has "exited unexpectedly"."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is None:
            break
        if death := _by_itself(link):
            return death
        link = link.__cause__
    return None


def _by_itself(error: BaseException) -> Death | None:
    if isinstance(error, MemoryError):
        return Death.HOST
    if type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError"):
        return Death.DEVICE
    words = " ".join(part.lower() for part in error.args if type(part) is str)
    matches = (death for death, signs in _SIGNS if all(sign in words for sign in signs))
    return next(matches, None) if isinstance(error, RuntimeError) else None
