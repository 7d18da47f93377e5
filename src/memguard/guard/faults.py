"""Keeping memguard's own errors away from the training run."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from memguard.interpreter import signals, turns
from memguard.measure.user_code import is_user_class
from memguard.records.redaction import redact
from memguard.reporting import console

STRICT = "MEMGUARD_STRICT"  # set to raise instead, as memguard's own tests do
_GOES_ON = "the run goes on"

warn = console.caution


class Faults:
    """Turns an error in any part of memguard into one warning for that part."""

    def __init__(self) -> None:
        self.failed: dict[str, str] = {}  # by part, what went wrong

    @property
    def is_blinded(self) -> bool:
        """Whether a part failed without which a leak may have gone unseen."""
        return not self.failed.keys().isdisjoint(("watching", "the walk", "the analysis"))

    @contextmanager
    def contain(
        self, part: str, *, may_block: bool = False, then: str = _GOES_ON
    ) -> Iterator[None]:
        """``may_block`` is for other people's code, which a signal may have to end."""
        with signals.noted() if may_block else signals.deferred():
            try:
                yield
            except Exception as error:
                self.note(part, error, then)

    def note(self, part: str, error: Exception, then: str = _GOES_ON) -> None:
        if is_the_programs(error):
            raise error
        if isinstance(error, MemoryError) and threading.get_ident() in turns.own_threads:
            return  # it looks again in a moment, and the program may well catch its own
        # The machine's refusals are no bugs of ours.
        if os.environ.get(STRICT) and not isinstance(error, OSError | MemoryError):
            raise error
        if part not in self.failed:
            self.failed[part] = f"{part} failed ({_describe(error)})"
            warn(f"memguard: {self.failed[part]}; {then}")


def is_the_programs(error: Exception) -> bool:
    """From a signal handler, or of a class of the user's, as another thread may send."""
    return signals.came_from_handler(error) or is_user_class(type(error))


def _describe(error: Exception) -> str:
    """The message may quote anything of the program's, such as a key or a logger's address."""
    described = redact(traceback.format_exception_only(error)[-1].strip().splitlines()[0])
    places = [] if isinstance(error, OSError) else list(traceback.walk_tb(error.__traceback__))
    if not places:
        return described
    frame, line = places[-1]
    return f"{described}, at {os.path.basename(frame.f_code.co_filename)}:{line}"
