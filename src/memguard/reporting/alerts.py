"""The ``memguard`` logger, for people who are not watching the console."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType

from memguard.records import Finding

_LOGGER = logging.getLogger("memguard")
_LOGGER.addHandler(logging.NullHandler())  # or logging's last resort would print each record


def log_confirmed(words: str, finding: Finding) -> bool:
    """Returns whether the same words, shown as a warning, would reach a reader twice."""
    _LOGGER.warning("%s", words, extra={"finding": finding})
    # A filter may have dropped the record, and a rare double is better than silence.
    handlers = [] if _LOGGER.filters else [each for each in _handlers() if not each.filters]
    if getattr(warnings.showwarning, "__module__", None) == "logging":  # ``captureWarnings``
        return bool(handlers)
    return not _are_warnings_recorded() and any(map(_prints, handlers))


def _handlers() -> Iterator[logging.Handler]:
    logger = _LOGGER if _LOGGER.isEnabledFor(logging.WARNING) else None
    while logger:
        for handler in logger.handlers:
            if handler.level <= logging.WARNING and type(handler) is not logging.NullHandler:
                yield handler
        logger = logger.parent if logger.propagate else None


def _prints(handler: logging.Handler) -> bool:
    rich_file = getattr(getattr(handler, "console", None), "file", None)
    stream = getattr(handler, "stream", rich_file)
    if stream is None:
        return False
    with suppress(OSError, ValueError, AttributeError):
        return stream is sys.stderr or stream is sys.stdout or stream.fileno() in (1, 2)
    return False


def _are_warnings_recorded() -> bool:
    """``catch_warnings(record=True)`` puts a list's ``append`` in the place of the printer."""
    return type(getattr(warnings, "_showwarnmsg_impl", None)) is not FunctionType
