"""What every adapter does in the same way: begin and end a fit, and save, raise and stop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Protocol

from memguard.analysis.thresholds import BATCHES_BETWEEN_AGREEMENTS
from memguard.errors import LeakError, LimitError, RestartError
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit, Halt
from memguard.guard.monitor import Monitor
from memguard.guard.post_mortem import is_unexplained
from memguard.integrations.metrics_feed import MetricsFeed
from memguard.integrations.options import Configured
from memguard.integrations.ranks import torch_ranks
from memguard.integrations.restart.point import DECLINED, EXIT_STATUS
from memguard.integrations.restart.restarter import Restarter, Resumable, SaveError
from memguard.integrations.stops import follows_an_earlier_stop
from memguard.measure.walk.roots import Subject
from memguard.records import Outcome

_AGREEING = "agreeing with the other ranks"
_UNSAVED = "the run stops unsaved"


class Controls(Protocol):
    """The few things that differ from one framework to the next, for one fit."""

    ranks: int = 1  # how many processes must halt together

    def on_any_rank(self, flag: bool) -> bool:
        """A collective: every rank must call it at the same point."""
        return flag

    def save(self, monitor: Monitor | None) -> str | None:
        """Write a checkpoint, and say how to resume from it."""

    def save_may_fail(self) -> bool:
        """False where an error must reach the program: other ranks wait, or the code is its."""
        return self.ranks == 1

    def stop(self, *, at_once: bool) -> None:
        """Have the framework end the fit, unless the adapter does that itself."""
        return

    def resumable(self, *, between_epochs: bool) -> Resumable: ...


class Adapter(Configured):
    """A subclass turns hooks into the monitor's events, and calls ``_obey`` where it is safe."""

    _monitor: Monitor | None = None
    _restarter: Restarter | None = None  # for a fit that trains under ``on_limit: restart``
    _feed: MetricsFeed | None = None  # it outlasts the fit, whose last epoch is judged as it ends
    _has_stopped = _has_saved = _may_halt = _trains = False
    _resumes_inside_an_epoch = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in a fit that is under way."""
        return vars(self) | {"_monitor": None, "_restarter": None, "_feed": None}

    def _prepare_restart(self, rank: int = 0, ranks: int = 1) -> Restarter | None:
        is_on = self.config.enabled and self.config.on_limit == "restart"
        self._restarter = Restarter(rank, ranks, self.config.drop) if is_on else None
        return self._restarter

    def _begin_fit(self, describe: Callable[[], Fit], *, training: bool = True) -> None:
        self._has_stopped = self._has_saved = False
        self._may_halt, self._trains = self._session.may_halt, training
        self._monitor = self._session.begin(describe)
        is_fed = self.config.metrics and training
        self._feed = MetricsFeed(self._monitor) if self._monitor and is_fed else None

    def _end_fit(self, controls: Controls) -> None:
        finished = self._restarter if self._trains and not self._has_stopped else None
        try:
            self._remark(finished.likeness() if finished else None)
            if self._monitor:
                self._monitor.end_fit(Outcome.STOPPED if self._has_stopped else Outcome.FINISHED)
            if finished:
                finished.finish()
            self._raise_if_asked(controls)
        finally:
            self._let_go()

    def _fail(self, error: BaseException) -> None:
        monitor = self._let_go()
        if monitor is None and is_unexplained(error):  # as in moving a model, before its fit begins
            rank, ranks = torch_ranks()
            monitor = self._session.begin(
                lambda: Fit(lambda: Subject(None), rank=rank, ranks=ranks)
            )
        if monitor:
            monitor.fail(error)

    def _let_go(self) -> Monitor | None:
        Restarter.fits_ended += self._trains
        monitor, self._monitor, self._restarter, self._trains = self._monitor, None, None, False
        return monitor

    def _is_time_to_agree(self, batch: int, controls: Controls) -> bool:
        return self._may_halt and (controls.ranks == 1 or batch % BATCHES_BETWEEN_AGREEMENTS == 0)

    def _obey(self, controls: Controls, *, in_validation: bool = False) -> bool:
        """Carry out a halt, if any rank wants one. Returns whether the fit is to end."""
        if (halt := self._agreed_halt(controls)) is None:
            return False
        if halt.save and not self._has_saved:
            if self._restarter and not halt.message:
                if in_validation:
                    self._refuse(controls, "a fit cannot be taken up inside a validation")
                if self._waits_for_the_epochs_end(controls):
                    return False
                self._restart(controls, between_epochs=False)
            self._save(controls)
        _raise_for(halt)
        if halt.save and not self._has_stopped:
            self._raise_if_stopped_before(halt, controls)
        self._has_stopped = True
        controls.stop(at_once=halt.save)
        return True

    def _waits_for_the_epochs_end(self, controls: Controls) -> bool:
        """A halt keeps a margin, which is better spent than the restart given up."""
        if self._resumes_inside_an_epoch:
            return False
        return not _on_any_rank(controls, not (self._monitor and self._monitor.can_end_the_pass))

    def _raise_if_stopped_before(self, halt: Halt, controls: Controls) -> None:
        """Or a search would go on to score trials that took a step or two."""
        danger, monitor = halt.danger, self._monitor
        had_no_room = bool(danger and monitor and follows_an_earlier_stop(danger, monitor))
        if _on_any_rank(controls, had_no_room):
            self._abandon()
            raise LimitError(
                "memguard: this fit has no room to finish, and an earlier one was already "
                "stopped at the limit"
            )

    def _obey_in_validation(self, controls: Controls) -> bool:
        """Returns whether the pass must end here. Ranks may differ in batches, so cannot agree."""
        monitor = self._monitor
        if not (monitor and monitor.halt and monitor.halt.save and controls.ranks == 1):
            return False
        # A restart waits for the end of the pass if it can.
        if not self._restarter or monitor.must_cut_validation(is_saved=False):
            self._obey(controls, in_validation=True)
        if must_cut := self._has_saved and monitor.must_cut_validation(is_saved=True):
            monitor.remark("the last validation was cut short, so its metrics are partial")
        return must_cut

    def _wants_restart(self, controls: Controls, *, between_epochs: bool) -> bool:
        """Asked by every rank at once. As an epoch ends: whether the next one would not fit."""
        if self._restarter is None or self._has_stopped:
            return False
        if between_epochs and self._monitor and not self._obstacle(controls, between_epochs=True):
            self._monitor.look_ahead()
        halt = self._agreed_halt(controls)
        return halt is not None and halt.save and not halt.message

    def _restart_if_wanted(self, controls: Controls) -> None:
        """As an epoch begins, once the monitor has heard of it and has judged the one before."""
        if self._wants_restart(controls, between_epochs=True):
            if self._monitor:
                self._monitor.retract_epoch()
            self._restart(controls, between_epochs=True)

    def _may_restart(self, controls: Controls, *, between_epochs: bool) -> bool:
        obstacle = self._obstacle(controls, between_epochs=between_epochs)
        if is_hindered := _on_any_rank(controls, obstacle is not None):
            self._decline(controls, obstacle or "another rank cannot")
        return not is_hindered

    def _decline(self, controls: Controls, reason: str) -> None:
        """A stop follows. A run that has been restarted is refused."""
        if self._restarter and Restarter.has_resumed:
            self._refuse(controls, reason)
        self._restarter = None
        self._remark(f"{DECLINED}: {reason}")

    def _restart(self, controls: Controls, *, between_epochs: bool) -> None:
        """End the process, or raise. Returns only if a stop is to follow."""
        restarter, monitor = self._restarter, self._monitor
        if restarter is None or not self._may_restart(controls, between_epochs=between_epochs):
            return
        self._before_restart()
        resumable = controls.resumable(between_epochs=between_epochs)
        try:
            self._remark(restarter.save(resumable, monitor, partial(_on_any_rank, controls)))
        except RestartError as refusal:
            self._refuse(controls, str(refusal))
        except SaveError as failure:
            then = "trying to stop with a checkpoint"
            self._faults.note("saving for a restart", failure.args[0], then)
            self._decline(controls, "the save failed")
            return
        if monitor:
            if not between_epochs:
                monitor.retract_epoch()
            monitor.end_fit(Outcome.RESTARTED)
        self._before_exit()
        _on_any_rank(controls, False)  # a launcher kills all ranks once the first has gone
        self._let_go()
        raise SystemExit(EXIT_STATUS)

    def _before_restart(self) -> None:
        """The fit is about to be saved for a restart."""

    def _before_exit(self) -> None:
        """The fit is saved for a restart, and the framework is about to see ``SystemExit``."""

    def _refuse(self, controls: Controls, reason: str) -> NoReturn:
        """The rest of the script would take a model that is half trained for the result."""
        self._remark(f"{DECLINED}: {reason}")
        self._save(controls)
        self._abandon()
        words = f"memguard: memory is running out, and the run cannot restart: {reason}"
        raise RestartError(words) from None

    def _abandon(self) -> None:
        if monitor := self._let_go():
            monitor.end_fit(Outcome.STOPPED)

    def _obstacle(self, controls: Controls, *, between_epochs: bool) -> str | None:
        assert self._restarter
        restarter, resumable = self._restarter, controls.resumable(between_epochs=between_epochs)
        if restarter.ranks != controls.ranks:
            return "the ranks were joined or parted after the watch began"
        return restarter.obstacle() or resumable.obstacle() or restarter.futility(resumable)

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
        self._has_saved = True
        saving = self._faults.contain("saving the checkpoint", may_block=True, then=_UNSAVED)
        with saving if controls.save_may_fail() else nullcontext():
            self._remark(controls.save(self._monitor))

    @property
    def _faults(self) -> Faults:
        return self._monitor.faults if self._monitor else self._session.faults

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
    return replace(own, save=save, message=own.message or elsewhere)


def _raise_for(halt: Halt) -> None:
    if halt.message:
        raise LeakError(halt.message, halt.leaks)
