"""Looking at the program's objects while its other threads and its collector stand still.

Even a reference does harm: NumPy refuses to resize an array that someone else refers to, and
CPython a tuple that it is still building. A thread gets the GIL only by waiting for it for a whole
switch interval, so a long interval keeps the others out until memguard has let go of everything.

A turn can be cut short, by a native call that gives up the GIL or by outlasting its interval. What
could crash the process must therefore go through ``atomic`` as well.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from memguard.interpreter import clocks

_AMPLE = 5.0  # seconds: enough for any task, also on a machine that is overloaded
# A thread that never gives up the GIL gets as long a turn as memguard. Beside one, turns are short.
_SHORTEST = 0.05
_FIRST = 0.25
_MARGIN = 4  # times what the same task took before
_ROUNDING = 0.5e-6  # the interpreter truncates the interval to microseconds

own_threads: set[int] = set()  # memguard's, which touch nothing of the program's out of turn

_lock = threading.RLock()
_current: Turn | None = None
_durations: dict[str, float] = {}


class Turn:
    def __init__(self) -> None:
        self.skipped: set[str] = set()  # what was not safe to read, in words for the report
        self._intervals: tuple[float, float] | None = None  # the program's and ours
        self._was_collecting = False
        self._ends = float("inf")

    def begin(self, needed: float) -> None:
        theirs = sys.getswitchinterval()
        for seconds in (min(needed, _AMPLE), _AMPLE):
            self._intervals = theirs, max(theirs, seconds)
            sys.setswitchinterval(self._intervals[1])
            asked = clocks.monotonic()
            if not is_only_thread():
                clocks.sleep(1e-5)  # a thread that is waiting already goes by the old interval
            self._ends = clocks.monotonic() + seconds
            if clocks.monotonic() - asked >= seconds:
                break
        self._was_collecting = gc.isenabled()
        gc.disable()

    def share(self) -> None:
        """Let the other threads run as usual from now on."""
        if self._intervals is not None:
            (theirs, ours), self._intervals = self._intervals, None
            if abs(sys.getswitchinterval() - ours) < 4 * _ROUNDING:
                sys.setswitchinterval(theirs + _ROUNDING)

    def share_if_over(self) -> None:
        """Or each further call that gives up the GIL would wait a whole turn to get it back."""
        if self._intervals is not None and clocks.monotonic() > self._ends:
            self.share()

    def end(self) -> None:
        if self._was_collecting:
            gc.enable()
        self.share()


@contextmanager
def take_turn(task: str, seconds: float | None = None) -> Iterator[Turn]:
    """Drop every reference to the program's objects before leaving the block.

    ``seconds`` is how long the task takes, if that is known.
    """
    global _current
    with _lock:
        if _current is not None:
            yield _current
            return
        expected = _MARGIN * _durations[task] if task in _durations else _FIRST
        _current = turn = Turn()
        try:
            turn.begin(seconds or max(expected, _SHORTEST))
            started = clocks.monotonic()
            yield turn
            _durations[task] = min(clocks.monotonic() - started, _FIRST * 2)
        finally:
            _current = None
            turn.end()


def share_turn() -> None:
    """Call before anything that gives up the GIL, such as an operator or a system call."""
    if _current is not None:
        _current.share()


def note_skipped(what: str) -> None:
    if _current is not None:
        _current.skipped.add(what)


def is_only_thread() -> bool:
    # ``sys._current_frames`` knows of more, but holds their frames, and their variables with them.
    return sys._current_exceptions().keys() <= {threading.get_ident(), *own_threads}


def others_can_wait() -> bool:
    """False where other threads run and there is no GIL to hold them up."""
    return getattr(sys, "_is_gil_enabled", lambda: True)() or is_only_thread()


def _after_fork() -> None:
    """Another thread may fork during a turn, which nothing in the child would end."""
    global _current, _lock
    if _current is not None:
        _current.end()
    _current, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
