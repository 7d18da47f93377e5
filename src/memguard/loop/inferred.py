"""Marking a PyTorch loop from outside, for as long as it marks nothing itself."""

from __future__ import annotations

from typing import Any

from memguard.integrations.follower import Follower
from memguard.loop.adapter import LoopAdapter
from memguard.records import Phase


class InferredMarks:
    """Passes on what a ``Follower`` has worked out."""

    def __init__(self, loop: LoopAdapter) -> None:
        self._loop = loop
        self._is_paused = False

    def step(self) -> None:
        self._loop.step(is_inferred=True)

    def model(self) -> object:
        return self._loop.controls.model()

    def epoch(self, *, endless: bool) -> None:
        loop = self._loop
        loop.controls.epoch += loop.has_started
        loop.begin_epoch(loop.controls.epoch, endless=endless)

    def begin_validation(self) -> None:
        self._is_paused = False
        self._loop.begin_phase(Phase.VALIDATION)

    def validation_batch(self) -> None:
        if self._is_paused:
            self._loop.charge_to(Phase.VALIDATION)
        self._is_paused = False
        self.step()

    def pause_validation(self) -> None:
        self._is_paused = True
        self._loop.charge_to(Phase.EPOCH_END)

    def end_validation(self) -> None:
        self._loop.return_to_training()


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
            self.tell(InferredMarks(self._loop))
        super().stepped(optimizer)
