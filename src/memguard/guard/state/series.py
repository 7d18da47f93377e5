"""The one series of a history: every observation by step, thinned to a bounded number."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from memguard.analysis import thresholds
from memguard.observations import BatchPair, Census, Mark, Moment, Observation, Reading
from memguard.records import Phase

# Which observations, how many of them, and whether a large ``patience`` needs more.
_KEPT: tuple[tuple[Callable[[Observation], object], int, bool], ...] = (
    (lambda o: Mark.FIT in o.at.marks, thresholds.WINDOWS_KEPT, True),
    (lambda o: Mark.EPOCH in o.at.marks, thresholds.WINDOWS_KEPT, True),
    (lambda o: o.census, thresholds.WALKS_KEPT, True),
    (lambda o: o.heap, thresholds.SEARCHES_TO_GIVE_UP, False),
    (lambda o: o.reading.workers, thresholds.RECENT, True),
    (lambda o: Mark.START in o.at.marks, 1, False),
    (lambda o: Mark.WARM in o.at.marks, 1, False),
    (lambda o: Mark.CLEANUP in o.at.marks, 1, False),
    (lambda o: True, thresholds.RECENT, False),
)


class SeriesStore:
    def __init__(self, patience: int) -> None:
        self.observations: list[Observation] = []
        self._now = Moment(serial=-1)
        self._counts = {"fit": 0, "epoch": 0, "validations": 0}  # cheaper to raise than a moment's
        self._is_behind = False
        self.pairs: list[BatchPair] = []  # for the next observation
        self._fit_began = self.now
        self._least = 2 * patience
        self._thin_at = thresholds.WINDOWS_KEPT

    @property
    def now(self) -> Moment:
        """Its counts run ahead of the latest observation's."""
        if self._is_behind:
            counts: dict[str, Any] = self._counts
            self._now, self._is_behind = replace(self._now, **counts), False
        return self._now

    @property
    def validations(self) -> int:
        return self._counts["validations"]

    def count(self, what: str) -> None:
        """One more fit or epoch has begun, or validation has ended."""
        self._counts[what] += 1
        self._is_behind = True
        if what == "fit":
            self._fit_began = self.now

    def moment(
        self, marks: Mark, trained: int, validated: int, index: int, *, validating: bool
    ) -> Moment:
        """The next place in the series, from the batches that are done in this fit."""
        at = replace(
            self.now,
            serial=self.now.serial + 1,
            marks=marks,
            step=self._fit_began.step + trained + validated,
            trained=self._fit_began.trained + trained,
            index=index,
            validating=validating,
        )
        self._now = replace(at, boundaries=at.boundaries + 1) if at.is_boundary else at
        return self.now

    def mark_cleanup(self) -> Moment:
        """At the latest moment."""
        at = self.now
        self._now = replace(at, marks=at.marks | Mark.CLEANUP, cleanups=at.cleanups + 1)
        return self._now

    def add(self, at: Moment, reading: Reading, by_phase: Mapping[Phase, int]) -> None:
        pairs, self.pairs = tuple(self.pairs), []
        self.observations.append(Observation(at, reading, by_phase=dict(by_phase), batches=pairs))
        if len(self.observations) > self._thin_at:
            kept = {0}
            for is_wanted, most, follows_patience in _KEPT:
                wanted = [o.at.serial for o in self.observations if is_wanted(o)]
                kept.update(wanted[-max(most, self._least if follows_patience else 0) :])
            self.observations = [o for o in self.observations if o.at.serial in kept]
            self._thin_at = len(self.observations) + thresholds.RECENT

    def amend(self, **fields: Any) -> None:
        """Add what a probe found to the latest observation."""
        self.observations[-1] = replace(self.observations[-1], **fields)
        if "heap" in fields:
            whole = [n for n, o in enumerate(self.observations) if o.heap and o.heap.has_libraries]
            for number in whole[:-2]:  # each takes a megabyte, and two are compared
                self.observations[number] = replace(self.observations[number], heap=None)

    @property
    def has_begun(self) -> bool:
        """Whether the latest fit has started a pass."""
        return self.now.epoch > self._fit_began.epoch

    @property
    def latest_walk(self) -> tuple[Observation, Census] | None:
        return next(((o, o.census) for o in reversed(self.observations) if o.census), None)
