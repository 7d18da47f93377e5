"""Checking and changing shared objects in one step that no other thread can interrupt.

The interpreter hands over the GIL, and runs signal handlers, only between bytecodes. So a check
is written down here without being run, and ``commit`` then runs checks and changes from inside
a single C call. Every function passed in must be written in C and keep the GIL. Where there is no
GIL this protects nothing, so ask ``turns.others_can_wait`` first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress
from operator import eq, methodcaller
from typing import Any

Check = Iterator[bool]
Change = partial[Any]


def expect(result: object, subject: object, *functions: Callable[[Any], object]) -> Check:
    """The check that ``subject``, passed through each function in turn, gives ``result``."""
    values: Iterable[Any] = [subject]
    for function in functions:
        values = map(function, values)
    return map(eq, values, [result])


def holds(checks: Iterable[Check]) -> bool:
    """Run the checks in order, up to the first that fails. A check can be run only once."""
    return all(chain.from_iterable(checks))


def commit(checks: list[Check], changes: list[Change]) -> bool:
    """Make all of the changes if every check holds, or else none."""
    verdict = map(all, [chain.from_iterable(checks)])
    calls = map(methodcaller("__call__"), changes)
    try:
        return next(map(list, compress([calls], verdict)), None) is not None
    except (LookupError, AttributeError):  # a check looked for an entry that has since gone
        return False
