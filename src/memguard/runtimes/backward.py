"""Reading what torch's ``backward`` frees and replaces: saved tensors and gradients.

It does so without the GIL, and any thread may start one on any graph. So these are read only in
one step with the check that no other thread is inside the engine. ``tensor.grad = None`` is as bad:
it gives up the GIL while the tensor still points at the gradient that is being destroyed.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, is_not, not_
from types import FrameType
from typing import Any

from memguard.interpreter import turns

SKIPPED = (
    "autograd may have been running during a search, so gradients and what graphs have saved were "
    "not read: a kept graph is sized from the counters"
)

_DANGERS = frozenset(("run_backward", "grad"))  # names in the code of a running function
# A walk that saw these only between two of a thread's passes would take that for growth.
_seen_in_backward: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def unless_in_backward(values: Iterable[Any]) -> list[Any] | None:
    """The lazy ``values``, which native functions alone must compute. None if that is not safe."""
    is_likely = bool(_seen_in_backward) and any(
        thread.is_alive() and thread.ident != threading.get_ident()
        for thread in list(_seen_in_backward)
    )
    if not is_likely and turns.others_can_wait():
        # No variable may hold this frame: the cycle would keep ``values`` alive.
        read = next(map(list, compress([values], _all_clear(sys._getframe()))), None)
        if read is not None:
            return read
        _remember_threads()
    turns.note_skipped(SKIPPED)
    return None


def _all_clear(own: FrameType) -> Iterator[bool]:
    tops = chain.from_iterable(map(dict.values, starmap(sys._current_frames, [()])))
    return map(not_, map(any, [_dangers(filter(partial(is_not, own), tops))]))


def _dangers(tops: Iterable[FrameType]) -> Iterator[bool]:
    """For every frame of these stacks, whether its code may do either. Lazy and native."""
    steps: Any = map(chain, zip(tops), repeat(repeat("f_back")))
    stacks: Any = map(partial(takewhile, bool), map(accumulate, steps, repeat(getattr)))
    names = map(attrgetter("f_code.co_names"), chain.from_iterable(stacks))
    return map(not_, map(_DANGERS.isdisjoint, names))


def _remember_threads() -> None:
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    for thread in threading.enumerate():
        if thread.ident in tops and any(_dangers([tops[thread.ident]])):
            _seen_in_backward.add(thread)
