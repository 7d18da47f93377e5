"""What every adapter does in the same way: begin and end a fit, and save, raise and stop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from memguard.analysis.thresholds import BATCHES_BETWEEN_AGREEMENTS
from memguard.errors import LeakError
from memguard.guard.fit import Fit, Halt
from memguard.guard.monitor import Monitor
from memguard.integrations.options import Configured

_AGREEING = "agreeing with the other ranks"


class Controls(Protocol):
    """The few things that differ from one framework to the next, for one fit."""

    @property
    def ranks(self) -> int:
        """How many processes must halt together."""

    def on_any_rank(self, flag: bool) -> bool:
        """A collective: every rank must call it at the same point."""

    def save(self, monitor: Monitor | None) -> str | None:
        """Write a checkpoint, and say how to resume from it."""

    def save_may_fail(self) -> bool:
        """False where an error must reach the program: other ranks wait, or the code is its."""

    def stop(self, *, at_once: bool) -> None: ...


class Adapter(Configured):
    """A subclass turns hooks into the monitor's events, and calls ``_obey`` where it is safe."""

    _monitor: Monitor | None = None
    _has_stopped = _has_saved = _may_halt = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a fit that is under way."""
        return vars(self) | {"_monitor": None}

    def _begin_fit(self, describe: Callable[[], Fit]) -> None:
        self._has_stopped = self._has_saved = False
        self._may_halt = self._session.may_halt
        self._monitor = self._session.begin(describe)

    def _end_fit(self, controls: Controls) -> None:
        try:
            if self._monitor:
                self._monitor.end_fit(stopped=self._has_stopped)
            self._raise_if_asked(controls)
        finally:
            self._monitor = None

    def _fail(self, error: BaseException) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.fail(error)

    def _is_time_to_agree(self, batch: int, controls: Controls) -> bool:
        return self._may_halt and (controls.ranks == 1 or batch % BATCHES_BETWEEN_AGREEMENTS == 0)

    def _obey(self, controls: Controls) -> bool:
        """Carry out a halt, if any rank wants one. Returns whether the fit is to end."""
        if (halt := self._agreed_halt(controls)) is None:
            return False
        if halt.save and not self._has_saved:
            self._has_saved = True
            self._save(controls)
        _raise_for(halt)
        self._has_stopped = True
        controls.stop(at_once=halt.save)
        return True

    def _obey_if_out_of_room(self, controls: Controls) -> None:
        """In validation, where ranks may differ in their number of batches and so cannot agree."""
        halt = self._monitor and self._monitor.halt
        if halt and halt.save and controls.ranks == 1:
            self._obey(controls)

    def _raise_if_asked(self, controls: Controls) -> None:
        if self.config.on_leak == "raise" and (halt := self._agreed_halt(controls)):
            _raise_for(halt)

    def _agreed_halt(self, controls: Controls) -> Halt | None:
        """If the ranks cannot agree, none may leave the others waiting."""
        own, faults = self._monitor.halt if self._monitor else None, self._session.faults
        if not self._may_halt or controls.ranks == 1:
            return own
        if _AGREEING not in faults.failed:
            with faults.contain(_AGREEING, may_block=True):
                return _among_ranks(own, controls.on_any_rank)
        return None

    def _save(self, controls: Controls) -> None:
        remark = None
        if controls.save_may_fail():
            with self._session.faults.contain("saving the checkpoint", may_block=True):
                remark = controls.save(self._monitor)
        else:
            remark = controls.save(self._monitor)
        if remark and self._monitor:
            self._monitor.history.remark(remark)


def _among_ranks(own: Halt | None, on_any_rank: Callable[[bool], bool]) -> Halt | None:
    """What all ranks do, given what each wants. All make the same calls of the collective."""
    if not on_any_rank(own is not None):
        return None
    own = own or Halt()
    save, fail = on_any_rank(own.save), on_any_rank(bool(own.message))
    elsewhere = "memguard: a leak was confirmed on another rank" if fail else ""
    return Halt(save, own.leaks, own.message or elsewhere)


def _raise_for(halt: Halt) -> None:
    if halt.message:
        raise LeakError(halt.message, halt.leaks)
