"""Deciding when an unedited program's fit begins, and when another has taken its place."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memguard.integrations.torch_hooks import Listener
from memguard.interpreter import clocks, signals
from memguard.loop.follower import Follower

if TYPE_CHECKING:
    from memguard.auto.guard import AutoGuard

# Their loops get a callback, or have been denied one on purpose.
_TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "keras.", "transformers.trainer.")
_LEAST_STEPS_OF_A_FIT = 4  # an optimizer that is replaced sooner belongs to an inner loop
_MOST_OPTIMIZERS = 64

_SHORT_FIT, _MOST_SHORT_FITS = 1.0, 16  # seconds; enough fits for any verdict
_Site = tuple[tuple[str, int], ...]


class Scout(Listener):
    """Follows one thread at a time: the first to take a step."""

    def __init__(self, announce: Callable[[str], None], complain: Callable[[Exception], None]):
        self._announce, self._complain = announce, complain
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._guard: AutoGuard | None = None
        self._thread: threading.Thread | None = None
        self._known: dict[int, weakref.ref[Any]] = {}  # the optimizers of this fit
        self._declined: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._site: _Site = ()
        self._first_step = self._short_fits = 0
        self._began_at = 0.0
        self._followers = _Followers()
        self._ends_at_exit = self._has_failed = False

    def stepped(self, optimizer: Any) -> None:
        known = self._known.get(id(optimizer))
        follower = self._followers.own
        is_ours = follower.marks is not None or self._thread is threading.current_thread()
        if (is_ours and known and known() is optimizer) or self._meet(optimizer):
            follower.stepped(optimizer)

    def opened(self, loader: Any, iterator: Any) -> None:
        self._followers.own.opened(loader, iterator)

    def drawing(self, iterator: Any) -> None:
        self._followers.own.drawing(iterator)

    def exhausted(self, iterator: Any) -> None:
        self._followers.own.exhausted(iterator)

    def switched(self, training: bool) -> None:
        self._followers.own.switched(training)

    def displaced(self) -> None:
        if self._thread is threading.current_thread():
            self._end(lambda guard: guard.give_way())

    def _meet(self, optimizer: Any) -> bool:
        """Returns whether its steps count."""
        thread = threading.current_thread()
        is_elsewhere = self._thread and self._thread is not thread and self._thread.is_alive()
        if is_elsewhere and self._guard:
            self._guard.doubt("another thread took steps too, and only one is followed")
        if self._has_failed or is_elsewhere or id(optimizer) in self._declined:
            return False
        if (site := _call_site()) is None:
            self._declined[id(optimizer)] = optimizer
            self.displaced()
            return False
        follower = self._followers.own
        alive = {key: each for key, each in self._known.items() if each() is not None}
        has_trained = follower.steps - self._first_step >= _LEAST_STEPS_OF_A_FIT
        is_successor = site == self._site or not alive
        if self._thread is not thread or (has_trained and is_successor):
            goes_on = self._thread is thread and self._guard is not None
            if not (goes_on and self._is_the_same_fit(optimizer)):
                self._end(lambda guard: guard.make_way_for(optimizer))
                alive = {}
            follower.follow(optimizer)
        self._known = dict(list(alive.items())[-_MOST_OPTIMIZERS:])
        self._known[id(optimizer)] = weakref.ref(optimizer)
        with signals.deferred():
            try:
                self._add(optimizer, site)
            except Exception as error:
                self._has_failed = True
                self._complain(error)
        return True

    def _is_the_same_fit(self, optimizer: Any) -> bool:
        """A great many short ones, as of an attack on each sample, cannot each pay for a fit."""
        if self._guard and self._guard.trains_the_same_model(optimizer):
            return True
        self._short_fits += clocks.monotonic() - self._began_at < _SHORT_FIT
        return self._short_fits > _MOST_SHORT_FITS

    def _add(self, optimizer: Any, site: _Site) -> None:
        from memguard.auto.guard import AutoGuard  # not every process that imports torch trains

        if self._guard:
            self._guard.add(optimizer)
            return
        follower, guard = self._followers.own, AutoGuard()
        self._guard, self._thread = guard, threading.current_thread()
        self._site, self._first_step, self._began_at = site, follower.steps, clocks.monotonic()
        if guard.config.enabled:
            guard.begin(optimizer, self._announce)
            follower.tell(guard)
        if not self._ends_at_exit:
            self._ends_at_exit = True
            _at_exit(self._exit)

    def _end(self, end: Callable[[AutoGuard], None]) -> None:
        guard, self._guard, self._thread, self._known = self._guard, None, None, {}
        self._followers.own.stop_telling()
        if guard and guard.config.enabled:
            end(guard)

    def _exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        is_clean = isinstance(error, SystemExit) and not error.code
        if error and not is_clean:
            self._followers.own.marks = None  # or the validation that it died in would be ended
        self._end(lambda guard: guard.end_with_the_process(None if is_clean else error))


class _Followers(threading.local):
    def __init__(self) -> None:
        self.own = Follower()


def _call_site() -> _Site | None:
    """The lines that led to this step. None inside a trainer that takes callbacks."""
    frame, lines = sys._getframe(1).f_back, []
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(_TRAINERS):
            return None
        if not str(frame.f_globals.get("__name__")).startswith("torch."):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def _at_exit(act: Callable[[], None]) -> None:
    import multiprocessing.util

    if multiprocessing.parent_process():  # a forked one skips ``atexit``
        multiprocessing.util.Finalize(None, act, exitpriority=0)
    else:
        atexit.register(act)
