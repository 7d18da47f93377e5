"""Telling steps, epochs and validation apart in a PyTorch loop that marks none of them."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memguard.integrations import torch_hooks
from memguard.interpreter.introspect import instance_dict, is_a
from memguard.records import Phase

if TYPE_CHECKING:  # any process with torch imports this module, and not every one trains
    from memguard.loop.adapter import LoopAdapter

_STEPS_TO_TAKE_THE_LEAD = 16  # more than a critic takes for each step of its generator
# Some loops call ``eval()`` in every step. After so many, only the rarer calls count.
_FREE_EVALUATIONS, _STEPS_BETWEEN_EVALUATIONS = 32, 50


@dataclass
class _Pass:
    loader: weakref.ref[Any]
    is_stream: bool
    opened_at: int  # in steps
    drawn_at: int = -1
    draws: int = 0
    is_exhausted: bool = False
    has_fed: bool = False  # a step has followed one of its batches

    def is_over(self, loader: weakref.ref[Any] | None) -> bool:
        """A loader that was made for one pass is gone at once, and is like no other."""
        return loader is not None and loader() is self.loader() is not None


class Follower(torch_hooks.Listener):
    """A step is one of the leading optimizer. An epoch is a pass over the loader that feeds it."""

    def __init__(self) -> None:
        self.marks: LoopAdapter | None = None
        self.steps = 0
        self._lead: weakref.ref[Any] | None = None
        self._steps_without_lead = 0
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._feeder: _Pass | None = None
        self._drawn: _Pass | None = None  # the last with gradients on, since the last step
        self._held_out: dict[int, weakref.ref[Any]] = {}  # loaders whose whole pass saw no step
        self._is_new_epoch = self._is_validating = self._trains_in_train_mode = False
        self._has_a_batch = False  # of validation, which is over when the next is asked for
        self._evaluations = self._evaluated_at = 0
        self._has_gradients = sys.modules["torch"].is_grad_enabled

    def tell(self, marks: LoopAdapter) -> None:
        """From the next step on, which begins an epoch."""
        self.marks, self._is_new_epoch, self._is_validating = marks, True, False

    def stop_telling(self) -> None:
        if self.marks and self._is_validating:
            self._end_validation(self.marks)
        self.marks = None

    def follow(self, optimizer: Any) -> None:
        self._lead, self._steps_without_lead = weakref.ref(optimizer), 0

    def stepped(self, optimizer: Any) -> None:
        lead = self._lead and self._lead()
        if lead is not optimizer:
            self._steps_without_lead += 1
            if lead is not None and self._steps_without_lead <= _STEPS_TO_TAKE_THE_LEAD:
                return
            self.follow(optimizer)
        drawn, self._drawn, self._steps_without_lead = self._drawn, None, 0
        if drawn and not drawn.has_fed:
            self._note_feeder(drawn)
        self.steps += 1
        if marks := self.marks:
            if self._is_validating:
                self._end_validation(marks)
            if self._is_new_epoch:
                self._trains_in_train_mode = _is_in_train_mode(marks.controls.model())
                self._begin_epoch(marks)
            marks.step(is_inferred=True)

    def opened(self, loader: Any, iterator: Any) -> None:
        streams = sys.modules["torch"].utils.data.IterableDataset
        is_stream = is_a(instance_dict(loader).get("dataset"), streams)
        if _is_plain_key(iterator):
            self._passes[iterator] = _Pass(weakref.ref(loader), is_stream, self.steps)

    def drawing(self, iterator: Any) -> None:
        this = self._passes.get(iterator) if _is_plain_key(iterator) else None
        if this is None:
            return
        this.draws, this.drawn_at = this.draws + 1, self.steps
        has_gradients = self._has_gradients()
        if has_gradients:
            self._drawn = this
        marks = self.marks
        if marks is None or (this.has_fed and not self._is_validating):
            return
        if not this.has_fed and (not has_gradients or self._is_held_out(this, marks)):
            self._begin_validation(marks)
            marks.charge_to(Phase.VALIDATION)
            if self._has_a_batch:
                marks.step(is_inferred=True)
            self._has_a_batch = True
            return
        feeder = self._feeder
        is_next_pass = feeder and feeder is not this and this.is_over(feeder.loader)
        if self._is_validating and (this.has_fed or is_next_pass):
            self._end_validation(marks)
        if is_next_pass and this.draws == 1:
            self._note_feeder(this)
            if self._is_new_epoch:
                self._begin_epoch(marks)

    def exhausted(self, iterator: Any) -> None:
        this = self._passes.get(iterator) if _is_plain_key(iterator) else None
        if this is None:
            return
        this.is_exhausted, self._has_a_batch = True, False
        if this.opened_at == self.steps and not this.has_fed:
            alive = {key: each for key, each in self._held_out.items() if each() is not None}
            self._held_out = alive | {id(this.loader()): this.loader}
        if self.marks and self._is_validating:
            self.marks.charge_to(Phase.EPOCH_END)  # another loader may follow

    def switched(self, training: bool) -> None:
        if (marks := self.marks) is None or self._is_new_epoch:
            return
        if training:
            if self._is_validating:
                marks.charge_to(Phase.EPOCH_END)
        elif self._is_in_eval_mode(marks) and not self._is_validating:
            is_rare = self.steps - self._evaluated_at >= _STEPS_BETWEEN_EVALUATIONS
            self._evaluated_at, self._evaluations = self.steps, self._evaluations + 1
            if is_rare or self._evaluations <= _FREE_EVALUATIONS:
                self._begin_validation(marks)
                torch_hooks.hear_next_train()

    def _note_feeder(self, this: _Pass) -> None:
        """Of loaders that feed a step together, the epochs stay those of the first to be seen."""
        feeder, this.has_fed = self._feeder, True
        self._held_out.pop(id(this.loader()), None)
        if feeder and not this.is_over(feeder.loader):
            is_drawn_too = feeder.drawn_at == self.steps and not feeder.is_exhausted
            if is_drawn_too:
                return
        # ``next(iter(loader))`` in each step makes no epochs.
        self._is_new_epoch |= bool(feeder and (feeder.is_exhausted or feeder.draws > 1))
        self._feeder = this

    def _is_held_out(self, this: _Pass, marks: LoopAdapter) -> bool:
        return this.is_over(self._held_out.get(id(this.loader()))) or self._is_in_eval_mode(marks)

    def _is_in_eval_mode(self, marks: LoopAdapter) -> bool:
        return self._trains_in_train_mode and not _is_in_train_mode(marks.controls.model())

    def _begin_epoch(self, marks: LoopAdapter) -> None:
        is_first = self._feeder is None or self._feeder.opened_at == 0
        self._is_new_epoch = False
        endless = is_first and (self._feeder is None or self._feeder.is_stream)
        marks.controls.epoch += marks.has_started
        marks.begin_epoch(marks.controls.epoch, endless=endless)

    def _begin_validation(self, marks: LoopAdapter) -> None:
        if not self._is_validating:
            self._is_validating, self._has_a_batch = True, False
            marks.begin_phase(Phase.VALIDATION)

    def _end_validation(self, marks: LoopAdapter) -> None:
        self._is_validating = False
        marks.return_to_training()


class UntilMarked(Follower):
    """Takes over at the second step with no mark: ``guard.step()`` follows the first."""

    def __init__(self, loop: LoopAdapter) -> None:
        super().__init__()
        self._loop = loop
        self._is_marked = False

    def give_way(self) -> None:
        """To the loop's own marks."""
        self.stop_telling()
        self._loop.forget_the_epoch()
        self._is_marked = True

    def stepped(self, optimizer: Any) -> None:
        if self._is_marked:
            self._loop.look_if_wanted()
            return
        if self.steps == 1 and self.marks is None:
            self.tell(self._loop)
        super().stepped(optimizer)


def _is_plain_key(iterator: object) -> bool:
    """Whether a weak table can hold it without running its code."""
    cls: Any = type(iterator)
    return cls.__hash__ is object.__hash__ and bool(cls.__weakrefoffset__)


def _is_in_train_mode(model: object) -> bool:
    return instance_dict(model).get("training") is not False
