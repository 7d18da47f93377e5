"""The thread that watches a whole program, and that the program cannot trip over.

``threading`` does not list it, so nothing joins it. It takes no signal, sets no timer or handler,
is between two looks whenever the process forks, and is not started again in the child.
"""

from __future__ import annotations

import _thread
import atexit
import math
import os
import signal
import sys
import threading
from contextlib import suppress

from memguard.analysis.thresholds import LOOKS_PER_SECOND
from memguard.auto import fork_warning
from memguard.auto.exits import listen_for_fatal_errors
from memguard.config import resolve_config
from memguard.guard.program import Program
from memguard.interpreter import clocks, turns
from memguard.interpreter.introspect import class_package
from memguard.measure.user_code import is_user_file
from memguard.reporting.log.folders import launched_ranks

_LONGEST_WAIT = 2.0  # seconds, for a look to end

_watchers: list[_Watcher] = []


def watch_the_program() -> None:
    """From now to the end of this process. A second call does nothing."""
    if not _watchers and (config := resolve_config(None, {})).enabled:
        main = threading.main_thread().ident or 0
        _watchers.append(_Watcher(Program(config, *launched_ranks(), main), main))


class _Watcher:
    def __init__(self, program: Program, main: int) -> None:
        self._program: Program | None = program
        self._main = main
        self._looking = _thread.allocate_lock()
        self._forks: set[int] = set()  # the threads that hold that lock for one
        self._forked_at = math.inf
        atexit.register(self._end)
        listen_for_fatal_errors(self._hear_of_exit)
        if sys.platform == "win32":
            _thread.start_new_thread(self._run, ())
            return
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._forget
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it is inherited
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        turns.own_threads.add(threading.get_ident())
        while self._program is not None:
            clocks.sleep(1 / LOOKS_PER_SECOND)
            with self._looking, suppress(MemoryError):
                if clocks.monotonic() > self._forked_at + 1 / LOOKS_PER_SECOND:
                    self._forked_at = math.inf  # the warning may come after our last hook
                    fork_warning.restore()
                is_running, is_importing = _state_of(self._main)
                if is_running and self._program is not None and not _is_open_mocked():
                    self._program.look(is_importing=is_importing)

    def _hear_of_exit(self, error: BaseException) -> None:
        if threading.get_ident() == self._main:  # elsewhere it ends only that thread
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
        program, self._program = self._program, None
        if program is not None and self._looking.acquire(timeout=_LONGEST_WAIT):
            program.end(error or getattr(sys, "last_value", None))

    def _before_fork(self) -> None:
        is_ours = threading.get_ident() in turns.own_threads
        if not is_ours and self._program and self._looking.acquire(timeout=_LONGEST_WAIT):
            self._forks.add(threading.get_ident())
            fork_warning.silence()

    def _after_fork(self) -> None:
        if threading.get_ident() in self._forks:
            self._forks.remove(threading.get_ident())
            self._forked_at = clocks.monotonic()
            self._looking.release()

    def _forget(self) -> None:
        self._program = None
        turns.own_threads.clear()
        fork_warning.restore()


def _is_open_mocked() -> bool:
    """As in a test, whose made-up file psutil would read to its end."""
    return class_package(type(open)) == "unittest"


def _state_of(thread: int) -> tuple[bool, bool]:
    """Whether the program's code is on its stack, and whether that waits for a library's import."""
    frame, is_importing = sys._current_frames().get(thread), False
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        is_importing |= frame.f_code.co_name == "_find_and_load"
        if frame.f_globals.get("__name__") == "__main__":  # an installed program
            break
        frame = frame.f_back
    return frame is not None, is_importing
