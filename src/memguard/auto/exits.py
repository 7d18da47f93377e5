"""Hearing of an error whose handler only fails the program, as Hydra's and many a ``main``'s do."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, NoReturn

from memguard.interpreter.memory_errors import failure_of


def listen_for_fatal_errors(hear: Callable[[BaseException], None]) -> None:
    sys.exit = update_wrapper(_Exit(sys.exit, hear), sys.exit)
    for name in {"exit", "quit"} & vars(builtins).keys():  # python -S has neither
        setattr(builtins, name, _Exit(getattr(builtins, name), hear))


class _Exit:
    """Like the built-in, it binds to no class and is pickled by its name."""

    def __init__(
        self, exit_: Callable[[Any], NoReturn], hear: Callable[[BaseException], None]
    ) -> None:
        self._exit, self._hear = exit_, hear

    def __call__(self, code: object = None) -> NoReturn:
        error = sys.exc_info()[1]
        if error is not None and failure_of(error) and code not in (None, 0):
            self._hear(error)
        self._exit(code)

    def __reduce__(self) -> str:
        return "exit"

    def __repr__(self) -> str:
        return repr(self._exit)
