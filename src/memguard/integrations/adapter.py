"""What every adapter does in the same way: begin and end a fit, and save, raise and stop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

from memguard.analysis.thresholds import BATCHES_BETWEEN_AGREEMENTS
from memguard.errors import LeakError
from memguard.guard.fit import Fit, Halt
from memguard.guard.monitor import Monitor
from memguard.integrations.metrics_feed import MetricsFeed
from memguard.integrations.options import Configured
from memguard.integrations.restart.point import EXIT_STATUS
from memguard.integrations.restart.restarter import Restarter, Resumable
from memguard.records import Outcome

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

    def resumable(self, *, between_epochs: bool) -> Resumable: ...


class Adapter(Configured):
    """A subclass turns hooks into the monitor's events, and calls ``_obey`` where it is safe."""

    _monitor: Monitor | None = None
    _restarter: Restarter | None = None  # for a fit that trains under ``on_limit: restart``
    _has_stopped = _has_saved = _may_halt = _trains = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a fit that is under way."""
        return vars(self) | {"_monitor": None, "_restarter": None}

    def _prepare_restart(self, rank: int = 0, ranks: int = 1) -> Restarter | None:
        is_on = self.config.enabled and self.config.on_limit == "restart"
        self._restarter = Restarter(rank, ranks) if is_on else None
        return self._restarter

    def _begin_fit(self, describe: Callable[[], Fit], *, training: bool = True) -> None:
        self._has_stopped = self._has_saved = False
        self._may_halt, self._trains = self._session.may_halt, training
        self._monitor = self._session.begin(describe)
        if self._restarter and training:
            self._restarter.announce(self._monitor)

    def _new_feed(self) -> MetricsFeed | None:
        """For a fit that has just begun, if it trains and its scalars are wanted."""
        is_fed = self.config.metrics and self._trains
        return MetricsFeed(self._monitor) if self._monitor and is_fed else None

    def _end_fit(self, controls: Controls) -> None:
        try:
            if self._monitor:
                self._monitor.end_fit(Outcome.STOPPED if self._has_stopped else Outcome.FINISHED)
            if self._restarter and self._trains and not self._has_stopped:
                self._restarter.finish()
            self._raise_if_asked(controls)
        finally:
            self._let_go()

    def _fail(self, error: BaseException) -> None:
        if monitor := self._let_go():
            monitor.fail(error)

    def _let_go(self) -> Monitor | None:
        Restarter.fits_ended += self._trains
        monitor, self._monitor, self._restarter, self._trains = self._monitor, None, None, False
        return monitor

    def _is_time_to_agree(self, batch: int, controls: Controls) -> bool:
        return self._may_halt and (controls.ranks == 1 or batch % BATCHES_BETWEEN_AGREEMENTS == 0)

    def _obey(self, controls: Controls) -> bool:
        """Carry out a halt, if any rank wants one. Returns whether the fit is to end."""
        if (halt := self._agreed_halt(controls)) is None:
            return False
        if halt.save and not self._has_saved:
            self._has_saved = True
            if not halt.message:
                self._restart(controls, between_epochs=False)
            self._save(controls)
        _raise_for(halt)
        self._has_stopped = True
        controls.stop(at_once=halt.save)
        return True

    def _obey_in_validation(self, controls: Controls) -> bool:
        """Returns whether the pass must end here. Ranks may differ in batches, so cannot agree."""
        monitor = self._monitor
        if not (monitor and monitor.halt and monitor.halt.save and controls.ranks == 1):
            return False
        # A restart waits for the end of the epoch if it can.
        if not self._restarter or monitor.must_cut_validation(is_saved=False):
            self._obey(controls)
        if must_cut := self._has_saved and monitor.must_cut_validation(is_saved=True):
            monitor.remark("the last validation was cut short, so its metrics are partial")
        return must_cut

    def _wants_restart_now(self, controls: Controls) -> bool:
        """Asked by every rank as an epoch ends: whether the next one would not fit."""
        if self._restarter is None or self._has_stopped:
            return False
        if self._monitor and not self._obstacle(controls, controls.resumable(between_epochs=True)):
            self._monitor.look_ahead()
        halt = self._agreed_halt(controls)
        return halt is not None and halt.save and not halt.message

    def _restart_if_wanted(self, controls: Controls) -> None:
        if self._wants_restart_now(controls):
            self._restart(controls, between_epochs=True)

    def _restart(self, controls: Controls, *, between_epochs: bool) -> None:
        """End the process. If it cannot be done, say why and return, so that a stop follows."""
        restarter, monitor, saved = self._restarter, self._monitor, None
        if restarter is None:
            return
        resumable = controls.resumable(between_epochs=between_epochs)
        obstacle = self._obstacle(controls, resumable)
        if _on_any_rank(controls, obstacle is not None):
            self._restarter = None
            self._remark(f"stopping and not restarting: {obstacle or 'another rank cannot'}")
            return
        with self._saving(controls, "saving for a restart", "trying to stop with a checkpoint"):
            vote = partial(_on_any_rank, controls)
            saved = restarter.save(resumable, monitor, vote, may_fail=controls.save_may_fail())
        if saved is None:
            self._restarter = None
            return
        self._remark(saved)
        if monitor:
            monitor.end_fit(Outcome.RESTARTED)
        _on_any_rank(controls, False)  # a launcher kills all ranks once the first has gone
        self._let_go()
        raise SystemExit(EXIT_STATUS)

    def _obstacle(self, controls: Controls, resumable: Resumable) -> str | None:
        if self._restarter and self._restarter.ranks != controls.ranks:
            return "the ranks were joined or parted after the watch began"
        return (self._restarter and self._restarter.obstacle()) or resumable.obstacle()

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
        with self._saving(controls, "saving the checkpoint", "the run stops unsaved"):
            self._remark(controls.save(self._monitor))

    def _saving(self, controls: Controls, part: str, then: str) -> AbstractContextManager[None]:
        if not controls.save_may_fail():
            return nullcontext()
        faults = self._monitor.faults if self._monitor else self._session.faults
        return faults.contain(part, may_block=True, then=then)

    def _remark(self, words: str | None) -> None:
        if words and self._monitor:
            self._monitor.remark(words)


def _on_any_rank(controls: Controls, flag: bool) -> bool:
    return controls.on_any_rank(flag) if controls.ranks > 1 else flag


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
