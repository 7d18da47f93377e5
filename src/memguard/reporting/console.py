"""Writing to the terminal of a program that is drawing progress bars on it."""

from __future__ import annotations

import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from memguard.errors import MemGuardWarning
from memguard.interpreter.introspect import package_of
from memguard.reporting.text import format_block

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
        sys.stderr.write(encodable(text, sys.stderr) + "\n")
        sys.stderr.flush()


def tell(words: str) -> None:
    """One line that begins with ``memguard:``."""
    say(format_block(words))


def warn(
    text: str, category: type[Warning], location: str | None = None, *, is_shown: bool = False
) -> None:
    """Issue a warning from ``"path:line"``, or else from the user's own line on the stack.

    Scripts switch all warnings off, and a run that is then killed must have been told. Others make
    them all errors, and watching must end no run. So only a filter that names memguard's warnings
    silences or raises them. ``is_shown`` says that the user has these words already.
    """
    path, line, module = _origin(location)
    warning = category(encodable(text, sys.stderr))
    action = _action(warning, module, line)
    if action == "error":
        raise warning
    if action != "ignore" and not is_shown:
        try:
            with _clear_of_progress_bars():
                # Without the line of source, which would read as a part of the advice.
                warnings.showwarning(warning, category, path, line, None, "")
        except _STREAM_ERRORS:
            say(text)


def caution(text: str) -> None:
    """A ``MemGuardWarning``, which no filter turns into the end of the run."""
    try:
        warn(text, MemGuardWarning)
    except MemGuardWarning:
        say(text)


def _action(warning: Warning, module: str, line: int) -> str:
    blanket = None  # the first "ignore" or "error" that is not about memguard
    for action, words, category, modules, number in list(warnings.filters):
        if (
            isinstance(warning, category)
            and (words is None or re.match(words, str(warning)))
            and (modules is None or re.match(modules, module))
            and number in (0, line)
        ):
            if category is type(warning) or "memguard" in getattr(words, "pattern", ""):
                return "default" if (blanket, action) == ("error", "ignore") else action
            if blanket is None and action not in ("ignore", "error"):
                return action
            blanket = blanket or action
    return "default"


def _origin(location: str | None) -> tuple[str, int, str]:
    """A file, a line and a module."""
    if location:
        path, _, line = location.rpartition(":")
        return path, int(line), path.removesuffix(".py")
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if package_of(frame) not in _LIBRARIES:
            return frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__"))
    return "memguard", 0, "memguard"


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
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        hook = frame.f_code.co_name
        if hook.startswith("on_") and package_of(frame) in _KERAS:
            return hook not in _HOOKS_BETWEEN_KERAS_BARS
    return False


def encodable(text: str, stream: object) -> str:
    encoding = getattr(stream, "encoding", None)
    try:
        return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
    except (LookupError, TypeError):
        return text
