"""A plain loop's marks, made or inferred, translated into the monitor's events."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import length_hint
from typing import Any, NoReturn, TypeVar

from memguard.analysis.save_size import Saving
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit
from memguard.integrations.adapter import Adapter
from memguard.integrations.ranks import from_first_rank, torch_ranks
from memguard.loop.controls import LoopControls
from memguard.records import Phase

_Item = TypeVar("_Item")
PHASES = (Phase.TRAIN, Phase.VALIDATION, Phase.CHECKPOINT, Phase.EPOCH_END)
_TRAIN = Phase.TRAIN  # looking a member up takes as long as a call


class _Stop(BaseException):
    """Leaves the ``with`` block from inside a loop that has no ``epochs`` to end."""


class LoopAdapter(Adapter):
    """It knows where the loop is, and ends or restarts it where that is safe."""

    def __init__(self, controls: LoopControls, options: Mapping[str, Any]) -> None:
        super().__init__(**options)
        self.controls = controls
        self.has_started = self.stopped = self._wants_a_look = False
        self._has_forgotten_how_to_save = False  # which would keep the model alive
        self._phase = Phase.TRAIN
        self._batches = dict.fromkeys(PHASES, 0)
        self._last_epochs_batches = 0

    @property
    def faults(self) -> Faults:
        return self._session.faults

    @property
    def has_ended_a_pass(self) -> bool:
        """Of training, if this one is as long as the one before."""
        return self._phase is _TRAIN and self._batches[_TRAIN] == self._last_epochs_batches

    def enter_block(self) -> bool:
        """Returns whether the fit is watched."""
        if self._has_forgotten_how_to_save and self.config.on_limit != "warn":
            raise RuntimeError("save= and state= last for one block: call memguard.watch again")
        self.has_started = self.stopped = False
        self.controls.first_epoch = None
        rank, ranks = torch_ranks()
        subject, has_session = self.controls.subject, "keras" in sys.modules
        if restarter := self._prepare_restart(rank, ranks):
            restarter.find_point(partial(from_first_rank, model=subject().model))
        task = "" if subject().optimizers else "the loop"  # which may only do inference
        self._begin_fit(
            partial(Fit, subject, task=task, rank=rank, ranks=ranks, has_session=has_session)
        )
        return self._monitor is not None

    def exit_block(self, error: BaseException | None) -> bool:
        """Returns False for an error that is the program's."""
        self._has_forgotten_how_to_save |= bool(self.controls.own_save or self.controls.state)
        self.controls.own_save, self.controls.state, self.controls.epochs = None, [], None
        if error is not None and not isinstance(error, _Stop):
            self._fail(error)
            return False
        self._end_fit(self._current_controls())
        return True

    def epochs(self, epochs: Iterable[_Item]) -> Iterator[_Item]:
        first = epochs.start if type(epochs) is range and epochs.step == 1 else 0  # a resume
        with suppress(OverflowError):
            if self._monitor and (planned := length_hint(epochs)):
                self._monitor.position.planned_epochs = self.controls.planned = first + planned
        for number, epoch in self._those_left(epochs, first):
            self.controls.epoch, is_later = number, self.has_started
            self.begin_epoch(number, endless=False)
            if self._restarter and is_later:
                self._restart_if_wanted(self._current_controls())
            if self._may_halt and self._must_end():
                if self._monitor:
                    self._monitor.retract_epoch()
                return
            yield epoch

    def begin_epoch(self, number: int, *, endless: bool) -> None:
        batches, self._batches[_TRAIN] = self._batches[_TRAIN], 0
        self.has_started, self._last_epochs_batches = True, batches
        if self._may_halt:
            self._current_controls()
        if monitor := self._monitor:
            monitor.begin_epoch(number, batches or None, endless=endless)
            monitor.between_batches(0, Phase.TRAIN)
            self._wants_a_look = not batches and monitor.wants_a_look_in_training

    def forget_the_epoch(self) -> None:
        self.has_started, self._batches[Phase.TRAIN] = False, 0

    def step(self, *, is_inferred: bool = False) -> None:
        phase = self._phase
        done = self._batches[phase] = self._batches[phase] + 1
        if self._monitor and phase in (Phase.TRAIN, Phase.VALIDATION):
            self._monitor.between_batches(done, phase)
        # Only steps that the program marks are known to be the same on all ranks.
        is_shared = phase is Phase.TRAIN and not is_inferred
        can_agree = self._may_halt and (is_shared or self.controls.ranks == 1)
        if can_agree and self._restarter and self._can_wait_for_the_epochs_end(phase):
            return
        if can_agree and self._is_time_to_agree(done, self.controls) and self._must_end():
            self._leave_the_loop()

    def look_if_wanted(self) -> None:
        """After an optimizer's step, in a loop that may mark none."""
        if self._wants_a_look and self._monitor:
            self._wants_a_look = False
            self._monitor.look_in_training()

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer, monitor = self._phase, self._monitor
        self.begin_phase(phase)
        try:
            yield
        finally:
            inner, self._phase = self._phase, outer
        if monitor and inner is Phase.VALIDATION:
            monitor.end_validation()
        if monitor:
            # Unmarked code that follows may train, so only steps can tell it from the epoch's end.
            has_steps = self._batches[Phase.TRAIN] > 0
            is_over = outer is Phase.TRAIN and (has_steps or inner is Phase.TRAIN)
            monitor.enter(Phase.EPOCH_END if is_over else outer)

    def begin_phase(self, phase: Phase) -> None:
        self._phase, monitor = phase, self._monitor
        if monitor and phase is Phase.VALIDATION:
            self._batches[Phase.VALIDATION] = 0
            monitor.begin_validation()
            monitor.between_batches(0, Phase.VALIDATION)
        elif monitor:
            monitor.enter(phase)

    def charge_to(self, phase: Phase) -> None:
        """Put what follows down to this phase, while the pass under way stays open."""
        if self._monitor:
            self._monitor.enter(phase)

    def return_to_training(self) -> None:
        self._phase = Phase.TRAIN
        if self._monitor:
            self._monitor.end_validation()
            self._monitor.enter(Phase.TRAIN)

    def _begin_fit(self, describe: Callable[[], Fit], *, training: bool = True) -> None:
        saving = self.controls.saving if self.config.on_limit != "warn" else Saving
        super()._begin_fit(lambda: replace(describe(), saving=saving()), training=training)

    def _before_restart(self) -> None:
        if self.controls.own_save:
            self.controls.own_save()

    def _those_left(self, epochs: Iterable[_Item], first: int) -> Iterator[tuple[int, _Item]]:
        """Numbered, from the first that a restart has yet to run, with what that saved put back."""
        restarter, controls = self._restarter, self.controls
        is_second = controls.first_epoch is not None  # such a loop would be repeated whole
        controls.first_epoch = sys.maxsize if is_second else first
        if restarter is None or is_second:
            return enumerate(epochs, first)
        controls.epoch, controls.epochs = first, epochs
        numbered = controls.resumable(between_epochs=True).take_up(restarter, epochs)
        restarter.announce(self._monitor)
        return numbered

    def _can_wait_for_the_epochs_end(self, phase: Phase) -> bool:
        if phase is Phase.VALIDATION and self._monitor:
            return not self._monitor.must_cut_validation(is_saved=False)
        return self.has_ended_a_pass

    def _current_controls(self) -> LoopControls:
        """The process group may be made, or destroyed, inside the block."""
        self.controls.ranks = torch_ranks()[1] if self._may_halt else 1
        return self.controls

    def _must_end(self) -> bool:
        self.stopped |= self._obey(self._current_controls())
        return self.stopped

    def _leave_the_loop(self) -> NoReturn:
        raise _Stop
