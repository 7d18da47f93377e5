"""Writing to the terminal of a program that is drawing progress bars on it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

_KERAS = frozenset({"keras", "tf_keras"})
_LIBRARIES = (
    _KERAS
    | {"memguard", "tensorflow", "torch", "keras_tuner"}
    | {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
    | sys.stdlib_module_names
)
_HOOKS_BETWEEN_KERAS_BARS = frozenset({"on_train_begin", "on_epoch_begin", "on_train_end"})

# What writing to a closed, broken, missing or narrowly encoded stream raises.
_STREAM_ERRORS = (OSError, ValueError, AttributeError)


def say(text: str) -> None:
    """Print to standard error, if there is one that works."""
    with _clear_of_progress_bars(), suppress(*_STREAM_ERRORS):
        # One write, so that lines from several ranks do not interleave.
        sys.stderr.write(_encodable(text) + "\n")
        sys.stderr.flush()


def warn(text: str, category: type[Warning], location: str | None = None) -> None:
    """Issue a warning from ``"path:line"``, or else from the user's own line on the stack.

    Python prints that line below the text. Raises only if a filter says ``error``.
    """
    try:
        with _clear_of_progress_bars():
            if location:
                path, _, line = location.rpartition(":")
                warnings.warn_explicit(_encodable(text), category, path, int(line))
            else:
                warnings.warn(_encodable(text), category, stacklevel=_users_stack_level())
    except _STREAM_ERRORS:
        say(text)


@contextmanager
def _clear_of_progress_bars() -> Iterator[None]:
    # rich needs nothing: while it draws, it stands in for sys.stderr and prints above its bars.
    bars = ExitStack()
    with suppress(*_STREAM_ERRORS):
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        # Asking with no bar open would make tqdm create its multiprocessing lock.
        if tqdm is not None and getattr(tqdm, "_instances", True):
            bars.enter_context(tqdm.external_write_mode(file=sys.stderr))
    with suppress(*_STREAM_ERRORS):
        sys.stdout.flush()
    with suppress(*_STREAM_ERRORS):
        if _inside_keras_bar():
            sys.stderr.write("\n")
    try:
        yield
    finally:
        with suppress(*_STREAM_ERRORS):
            bars.close()


def _inside_keras_bar() -> bool:
    """Keras leaves the cursor at the end of its bar until the epoch's last callback has run."""
    for frame in _stack():
        hook = frame.f_code.co_name
        if hook.startswith("on_") and _package(frame) in _KERAS:
            return hook not in _HOOKS_BETWEEN_KERAS_BARS
    return False


def _users_stack_level() -> int:
    for level, frame in enumerate(_stack(), start=1):
        if _package(frame) not in _LIBRARIES:
            return level
    return 2


def _stack() -> Iterator[FrameType]:
    """The frames above the function that iterates. Holding its own would make a cycle."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _encodable(text: str) -> str:
    encoding = getattr(sys.stderr, "encoding", None)
    try:
        return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
    except (LookupError, TypeError):
        return text
