"""Keeping the program's signal handlers out of memguard's code.

Python runs a handler inside whatever frame is current. There its exception would pass for one of
memguard's own, or for a failed system call, and it would find the collector switched off.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # ``signal`` makes an enum of every answer
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

_Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_void_p * 32  # room for any platform's ``struct sigaction``

_active: _StandIn | None = None


class _StandIn:
    """Takes the place of every handler that is written in Python."""

    def __init__(self) -> None:
        self.defers = False
        self.handlers: dict[int, _Handler] = {}
        self.pending: list[int] = []
        self.raised: list[BaseException] = []
        self._pid = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_impatient = number == _signal.SIGINT and number in self.pending
        if self.defers and not is_impatient and os.getpid() == self._pid:
            self.pending += [] if number in self.pending else [number]
            return
        self.pending = [other for other in self.pending if other != number]
        try:
            self.handlers[number](number, frame)
        except BaseException as error:
            self.raised += [error] if self is _active else []
            raise

    def install(self) -> None:
        for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True):
            if callable(handler):
                self.handlers[number] = handler
                _exchange(number, self)

    def remove(self, numbers: list[int]) -> None:
        """A handler that is back may raise at once, which must not keep the others away."""
        if numbers:
            try:
                if _signal.getsignal(numbers[0]) is self:
                    _exchange(numbers[0], self.handlers[numbers[0]])
            finally:
                self.remove(numbers[1:])

    def deliver(self) -> None:
        if self.pending:
            try:
                self(self.pending[0], sys._getframe())
            finally:
                self.deliver()


def deferred() -> AbstractContextManager[None]:
    """Handlers run as the block ends. Only a second Ctrl-C gets through sooner."""
    return _standing_in(defers=True)


def noted() -> AbstractContextManager[None]:
    """For work of any length: handlers run at once, and their errors are recognised afterwards."""
    return _standing_in(defers=False)


def came_from_handler(error: BaseException) -> bool:
    return _active is not None and any(error is raised for raised in _active.raised)


@contextmanager
def _standing_in(*, defers: bool) -> Iterator[None]:
    global _active
    outer = _active
    if threading.get_ident() != threading.main_thread().ident or (outer and outer.defers):
        yield
        return
    stand_in = outer or _StandIn()
    try:
        _active, stand_in.defers = stand_in, defers
        if outer is None:
            stand_in.install()
        yield
    finally:
        _active = outer
        try:
            if outer is None:
                stand_in.raised.clear()
                stand_in.remove(list(stand_in.handlers))
        finally:
            stand_in.defers = False  # so one that is left behind passes every signal on
            stand_in.deliver()


def _exchange(number: int, handler: Any) -> None:
    """Setting a handler also resets the kernel's flags, and any native handler put on top."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)
