"""The batches of an epoch's training before which memory is observed, whatever the pace."""

from __future__ import annotations

import math

from memguard.analysis.thresholds import INTO_A_PASS
from memguard.guard.position import Batches


class Looks:
    """They show what an epoch's end would hide, and whether a holder keeps its pace."""

    def __init__(self, training: Batches) -> None:
        self.wants_the_end = False  # of this pass
        self._training = training
        self._indices: list[float] = []

    def plan(self, *, is_opening: bool, awaits_waste: bool, is_following: bool) -> None:
        self.wants_the_end = is_opening or awaits_waste
        self._indices = [self.last, 1] if awaits_waste else [self.last]
        if is_following and (length := self._training.length):
            hook, part = self._training.per_hook, INTO_A_PASS * length
            self._indices += max(hook, int(part / 2)), max(2 * hook, math.ceil(part))

    @property
    def next(self) -> float:
        return min(self._indices, default=math.inf)

    @property
    def last(self) -> float:
        """The one that stands for the end of the pass, if that is wanted and known."""
        length, hook = self._training.length or 0, self._training.per_hook
        return length - hook if self.wants_the_end and length > hook else math.inf

    def take(self) -> bool:
        """Those that have come. Returns whether the last is among them."""
        index = self._training.index
        self._indices = [each for each in self._indices if each > index]
        return index >= self.last and self.take_the_end()

    def take_the_end(self) -> bool:
        """Returns whether it was still wanted."""
        was_wanted, self.wants_the_end = self.wants_the_end, False
        return was_wanted

    def give_up(self) -> None:
        self._indices = []
