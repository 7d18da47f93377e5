"""Telling the errors of a run that is out of memory from all others."""

from __future__ import annotations

import errno
import math
import re
import traceback
from collections.abc import Iterator

from memguard.records.scene import Failure, Shortage
from memguard.records.units import KIB

# Each library has its own exception, and some only say so in words. The first match counts.
_SIGNS = (
    (Shortage.SHARED, ("shared memory", "no space left")),
    (Shortage.SHARED, ("unable to allocate shared memory",)),
    (Shortage.SHARED, ("out of shared memory",)),
    (Shortage.SHARED, ("insufficient shared memory",)),
    (Shortage.SHARED, ("unable to write to file </torch_",)),
    (Shortage.SHARED, ("dataloader worker", "bus error")),
    (Shortage.WORKER, ("dataloader worker", "killed by signal: killed")),
    (Shortage.DEVICE, ("_status_alloc_failed",)),
    (Shortage.DEVICE, ("cufft_alloc_failed",)),
    (Shortage.DEVICE, ("cudnn_status", "alloc")),
    (Shortage.DEVICE, ("bad_alloc", "cuda")),
    (Shortage.HOST, ("t allocate memory",)),
    (Shortage.HOST, ("not enough memory",)),
    (Shortage.HOST, ("bad_alloc",)),
    (Shortage.HOST, ("out of host memory",)),
    (Shortage.DEVICE, ("out of memory",)),
    (Shortage.DEVICE, ("resource_exhausted",)),
    # These libraries swallow a failed allocation, and report what could then not be done.
    (Shortage.AMBIGUOUS, ("unable to find an engine",)),
    (Shortage.AMBIGUOUS, ("unable to find a valid cudnn algorithm",)),
    (Shortage.AMBIGUOUS, ("failed to get convolution algorithm",)),
    (Shortage.AMBIGUOUS, ("no algorithm worked",)),
    (Shortage.AMBIGUOUS, ("dnn library initialization failed",)),
    (Shortage.AMBIGUOUS, ("_status_internal_error",)),
    (Shortage.AMBIGUOUS, ("_status_not_initialized",)),
    (Shortage.AMBIGUOUS, ("cudnn_status_execution_failed",)),
    (Shortage.AMBIGUOUS, ("cufft_internal_error",)),
)
_LONGEST_CHAIN = 8

# TensorFlow names the allocator, whose memory may be the host's though the operation is a card's.
_ALLOCATOR = re.compile(r"by allocator (\w+)")
_OPERATION = re.compile(r"device:([a-z_]+):\d")
_OTHER_RESOURCES = re.compile(r"no space left|too many open files|quota")
_CARD = re.compile(r"by allocator gpu_(\d+)|gpu (\d+)(?: has a total capac|;)")
_REQUEST = re.compile(r"allocat(?:e|ing) (\d[\d,]*\.?\d*) ?([bkmgt])")
_TENSOR = re.compile(r"tensor with shape ?\[(\d+(?:,\d+)*)\] and type (\w+)")
_BITS = {"half": 16, "float": 32, "double": 64}


def failure_of(error: BaseException | None) -> tuple[Failure, BaseException] | None:
    """With the error that tells of it: a loader says only that a worker "exited unexpectedly"."""
    found = [(kind, link) for link in _chain(error) if (kind := _by_itself(link))]
    if not found:
        return None
    shortage, link = min(found, key=lambda pair: pair[0] is Shortage.AMBIGUOUS)
    cards = (match for each in _chain(error) if (match := _CARD.search(_words(each))))
    card = next((int(match[1] or match[2]) for match in cards), None)
    return Failure(shortage, card, _requested(link)), link


def _requested(error: BaseException) -> int | None:
    is_numpys = type(error).__module__.startswith("numpy.")  # whose words are made on demand
    words = str(error).lower() if is_numpys else _words(error)
    if size := _REQUEST.search(words):
        unit: int = KIB ** "bkmgt".index(size[2])
        return round(float(size[1].replace(",", "")) * unit)
    if tensor := _TENSOR.search(words):
        bits = _BITS.get(tensor[2]) or int(re.sub(r"\D", "", tensor[2]) or 8)
        return math.prod(map(int, tensor[1].split(","))) * bits // 8
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    link = error
    for _ in range(_LONGEST_CHAIN):
        if link is not None:
            yield link
            link = link.__cause__ or (link.__context__ if _is_from_a_clean_up(link) else None)


def _is_from_a_clean_up(error: BaseException) -> bool:
    """As when ``torch.save`` fails to close what it could not write. Nothing caught the first."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code.co_name == "__exit__" for frame in frames)


def _by_itself(error: BaseException) -> Shortage | None:
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return Shortage.HOST
    words, name = _words(error), type(error).__name__
    if name == "OutOfMemoryError":
        return Shortage.DEVICE
    if name == "ResourceExhaustedError":
        return _exhausted(words)
    is_from_xla = isinstance(error, ValueError) and words.startswith("resource_exhausted")
    if isinstance(error, RuntimeError) or is_from_xla or _tensorflows_message(error):
        return next((death for death, signs in _SIGNS if all(s in words for s in signs)), None)
    return None


def _exhausted(words: str) -> Shortage | None:
    if _OTHER_RESOURCES.search(words):
        return None
    place = _ALLOCATOR.search(words) or _OPERATION.search(words)
    return Shortage.HOST if place and re.search("cpu|host", place[1]) else Shortage.DEVICE


def _words(error: BaseException) -> str:
    """Without ``str``, which may be the program's code."""
    parts = (*error.args, _tensorflows_message(error))
    return " ".join(part.lower() for part in parts if type(part) is str)


def _tensorflows_message(error: BaseException) -> object:
    return vars(error).get("_message") if type(error).__module__.startswith("tensorflow.") else None
