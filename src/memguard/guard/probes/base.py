"""What every probe is: something that may answer requests, and may watch phases and batches."""

from __future__ import annotations

from typing import ClassVar, Protocol

from memguard.analysis.requests import Request
from memguard.guard.fit import Fit
from memguard.guard.position import Batches
from memguard.records import Phase


class Probe(Protocol):
    """What it finds goes into the series or the clues, as plain records, and never an object."""

    part: ClassVar[str]  # its name in a warning, should it fail
    answers: ClassVar[type[Request] | None] = None

    @property
    def is_busy(self) -> bool:
        """Whether it must hear of the coming phases and batches, whatever they cost."""
        return False

    def answer(self, request: Request, fit: Fit) -> bool:
        """Returns whether the analysis has something new to go on."""
        return False

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        """The index from which it wants to watch the batches of this pass."""
        return None

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        return

    def end_batch(self) -> None:
        """Follows each ``begin_batch``, if need be late."""
        return

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        """None: several have, or memguard itself has changed the program's objects."""
        return

    def begin_phase(self, phase: Phase, fit: Fit) -> None:
        return

    def end_fit(self) -> None:
        """However it has ended."""
        return

    def end_pass(self, batches: Batches) -> None:
        return
