"""Where one fit is: its epoch, the pass that is under way, and what has just ended."""

from __future__ import annotations

from dataclasses import replace

from memguard.guard.fit import Fit
from memguard.guard.pacing.batches import Batches
from memguard.observations import Mark, Progress
from memguard.records import Phase


class Position:
    def __init__(self, fit: Fit) -> None:
        self.epoch = 0
        self.planned_epochs = fit.epochs
        self.in_epoch = False
        self.ended = Mark.NONE  # since the last observation
        self.training = self.batches = Batches(Phase.TRAIN, fit)
        self.validation = Batches(Phase.VALIDATION, fit)
        self.main = self.training if fit.training else self.validation

    @property
    def is_training(self) -> bool:
        return self.batches is self.training

    @property
    def validated(self) -> int:
        """Batches, besides those of the main pass."""
        return self.validation.done if self.main is self.training else 0

    def progress(self) -> Progress:
        left = self.validation.left
        if self.main is self.validation:
            return Progress(steps_left=left, left_in_pass=left)
        progress = self.training.progress(self.epoch, self.planned_epochs, in_pass=self.in_epoch)
        return progress if self.is_training else replace(progress, left_in_pass=left, endless=False)
