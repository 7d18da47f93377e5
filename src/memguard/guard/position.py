"""Where one fit is: its epoch, the pass that is under way, and what has just ended."""

from __future__ import annotations

from dataclasses import replace

from memguard.analysis.thresholds import KEEPS_PACE
from memguard.guard.fit import Fit
from memguard.records import Phase
from memguard.records.observations import Mark, Moment, Progress


class Batches:
    """Training's or validation's passes over the data, during one fit."""

    def __init__(self, phase: Phase, per_hook: int) -> None:
        self.phase = phase
        self.passes = 0
        self.length: int | None = None  # of this pass; if unsaid, of the one before
        self.endless = False
        self.index = 0  # batches of this pass that are done, which is also the next one's index
        self.is_running = False  # that one has begun
        self.per_hook = per_hook
        self._earlier = 0

    @property
    def done(self) -> int:
        """In this fit."""
        return max(0, self._earlier + self.index)

    @property
    def left(self) -> int | None:
        return None if self.length is None else max(0, self.length - self.index)

    def begin_pass(self, length: int | None, *, endless: bool) -> None:
        self._earlier += self.index
        self.length = length or self.index or None
        self.passes, self.index, self.endless, self.is_running = self.passes + 1, 0, endless, False

    def end_pass(self) -> None:
        """The batch that was running is done. A pass with no batches counts as one."""
        if self.is_running:
            self.index = min(self.index + self.per_hook, max(self.length or 0, self.index + 1))
        self.index, self.is_running = max(1, self.index), False

    def skip(self, batches: int) -> None:
        """These were done before a resume, and are no steps of this fit."""
        self._earlier -= batches


class Position:
    """Its counts go on from ``before``, the last moment of the fits before it."""

    def __init__(self, fit: Fit, before: Moment) -> None:
        self.epoch = self.epochs_ended = self.validations = 0
        self.planned_epochs = fit.epochs
        self.in_epoch = False
        self.ended = Mark.NONE  # since training last went on
        self.training = self.batches = Batches(Phase.TRAIN, fit.batches_per_hook)
        self.validation = Batches(Phase.VALIDATION, fit.batches_per_hook)
        self.main = self.training if fit.training else self.validation
        self._fit, self._before, self._boundaries = fit, before, before.boundaries

    @property
    def is_training(self) -> bool:
        return self.batches is self.training

    @property
    def steps(self) -> int:
        return self.training.done + self.validation.done

    @property
    def is_cut_short(self) -> bool:
        """Whether this epoch's training is too far from whole to compare with the others'."""
        return self.training.index < KEEPS_PACE * (self.training.length or 0)

    def pass_boundary(self) -> None:
        """Whatever has ended is over, observed or not."""
        self._boundaries += self.ended is not Mark.NONE
        self.ended = Mark.NONE

    def moment(self, serial: int, marks: Mark) -> Moment:
        before, marks = self._before, marks | self.ended
        self.pass_boundary()
        return Moment(
            serial,
            marks,
            step=before.step + self.steps,
            trained=before.trained + self.main.done,
            index=self.main.index,
            epoch=before.epoch + self.main.passes,
            fit=before.fit + 1,
            validations=before.validations + self.validations,
            boundaries=self._boundaries,
            validating=self.batches is not self.main,
            is_outside=self._fit.is_outside,
        )

    def progress(self) -> Progress:
        """Against a plan that ends at its epochs or after its steps, whichever is first."""
        training, fit, in_validation = self.training, self._fit, self.validation.left
        if self.main is self.validation:
            return Progress(steps_left=in_validation, left_in_pass=in_validation)
        left = None if fit.steps is None else max(0, fit.steps - training.done)
        done: float = self.epoch
        end: float | None = self.planned_epochs
        if length := training.length:
            done += training.index / length if self.in_epoch else 0
            ends = [end, None if left is None else done + left / length]
            end = min((each for each in ends if each is not None), default=None)
            left = None if end is None else round(max(0, end - done) * length)
        progress = Progress(done, end, length, left, training.left, training.endless)
        if self.is_training:
            return progress
        return replace(progress, left_in_pass=in_validation, endless=False)
