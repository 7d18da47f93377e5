"""Telling the errors of a run that is out of memory from all others."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from enum import Enum


class Death(Enum):
    """Which memory ran out. The value completes "out of"."""

    HOST = "memory"
    DEVICE = "device memory"
    SHARED = "shared memory"
    WORKER = "memory, it seems: a loader worker was killed"
    # The error has other causes too, so it is a death only if a device had little room.
    AMBIGUOUS = "device memory, it seems: a library failed with little room left"


# Each library has its own exception, and some only say so in words. The first match counts.
_SIGNS = (
    (Death.SHARED, ("shared memory", "no space left")),
    (Death.SHARED, ("unable to allocate shared memory",)),
    (Death.SHARED, ("out of shared memory",)),
    (Death.SHARED, ("insufficient shared memory",)),
    (Death.SHARED, ("unable to write to file </torch_",)),
    (Death.SHARED, ("dataloader worker", "bus error")),
    (Death.WORKER, ("dataloader worker", "killed by signal: killed")),
    (Death.DEVICE, ("_status_alloc_failed",)),
    (Death.DEVICE, ("cufft_alloc_failed",)),
    (Death.DEVICE, ("cudnn_status", "alloc")),
    (Death.DEVICE, ("bad_alloc", "cuda")),
    (Death.HOST, ("t allocate memory",)),
    (Death.HOST, ("not enough memory",)),
    (Death.HOST, ("bad_alloc",)),
    (Death.HOST, ("out of host memory",)),
    (Death.DEVICE, ("out of memory",)),
    (Death.DEVICE, ("resource_exhausted",)),
    # These libraries swallow a failed allocation, and report what could then not be done.
    (Death.AMBIGUOUS, ("unable to find an engine",)),
    (Death.AMBIGUOUS, ("unable to find a valid cudnn algorithm",)),
    (Death.AMBIGUOUS, ("failed to get convolution algorithm",)),
    (Death.AMBIGUOUS, ("no algorithm worked",)),
    (Death.AMBIGUOUS, ("dnn library initialization failed",)),
    (Death.AMBIGUOUS, ("_status_internal_error",)),
    (Death.AMBIGUOUS, ("_status_not_initialized",)),
    (Death.AMBIGUOUS, ("cudnn_status_execution_failed",)),
    (Death.AMBIGUOUS, ("cufft_internal_error",)),
)
_LONGEST_CHAIN = 8

# TensorFlow names the allocator, whose memory may be the host's though the operation is a card's.
_ALLOCATOR = re.compile(r"by allocator (\w+)")
_OPERATION = re.compile(r"device:([a-z_]+):\d")
_OTHER_RESOURCES = re.compile(r"no space left|too many open files|quota")
_CARD = re.compile(r"by allocator gpu_(\d+)|gpu (\d+)(?: has a total capac|;)")


def death_of(error: BaseException) -> Death | None:
    """Also from its causes: a loader says only that a worker has "exited unexpectedly"."""
    deaths = [death for link in _chain(error) if (death := _by_itself(link))]
    return min(deaths, key=lambda death: death is Death.AMBIGUOUS, default=None)


def card_of(error: BaseException) -> int | None:
    """The number of the accelerator that was full, if the error gives it."""
    matches = (match for link in _chain(error) if (match := _CARD.search(_words(link))))
    return next((int(match[1] or match[2]) for match in matches), None)


def _chain(error: BaseException) -> Iterator[BaseException]:
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is not None:
            yield link
            link = link.__cause__


def _by_itself(error: BaseException) -> Death | None:
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return Death.HOST
    words, name = _words(error), type(error).__name__
    if name == "OutOfMemoryError":
        return Death.DEVICE
    if name == "ResourceExhaustedError":
        return _exhausted(words)
    is_from_xla = isinstance(error, ValueError) and words.startswith("resource_exhausted")
    if isinstance(error, RuntimeError) or is_from_xla or _tensorflows_message(error):
        return next((death for death, signs in _SIGNS if all(s in words for s in signs)), None)
    return None


def _exhausted(words: str) -> Death | None:
    if _OTHER_RESOURCES.search(words):
        return None
    place = _ALLOCATOR.search(words) or _OPERATION.search(words)
    return Death.HOST if place and re.search("cpu|host", place[1]) else Death.DEVICE


def _words(error: BaseException) -> str:
    """Without ``str``, which may be the program's code."""
    parts = (*error.args, _tensorflows_message(error))
    return " ".join(part.lower() for part in parts if type(part) is str)


def _tensorflows_message(error: BaseException) -> object:
    return vars(error).get("_message") if type(error).__module__.startswith("tensorflow.") else None
