"""What an adapter says about a fit, and what it may be asked to do about it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from memguard.analysis.limit_risk import Standing
from memguard.analysis.save_size import Saving
from memguard.analysis.thresholds import BATCHES_BETWEEN_AGREEMENTS
from memguard.measure.walk.roots import Subject
from memguard.records import Finding, Phase


@dataclass(frozen=True)
class Fit:
    """One call of ``fit``, or of a standalone evaluation."""

    subject: Callable[[], Subject]  # must not keep the objects alive between calls
    training: bool = True
    task: str = ""  # what its own batches are called, unless that is training or validation
    epochs: int | None = None  # the planned number, counted from 0 also after a resume
    steps: int | None = None  # training batches still planned
    batches_per_hook: int = 1
    rank: int = 0
    ranks: int = 1
    can_halt: bool = True  # False where one process could not take the others with it
    is_outside: bool = False  # it stands for the program outside its fits
    has_session: bool = False  # a Keras session, which a fix may clear
    saving: Saving = field(default_factory=Saving)
    on_finding: Callable[[Finding], object] | None = None
    thread: int = field(default_factory=threading.get_ident)  # whose frames are the program's

    @property
    def tasks(self) -> dict[Phase, str]:
        return {Phase.TRAIN if self.training else Phase.VALIDATION: self.task}

    @property
    def batches_to_halt(self) -> int:
        return self.batches_per_hook * (BATCHES_BETWEEN_AGREEMENTS if self.ranks > 1 else 1)


@dataclass(frozen=True)
class Halt:
    """A request to end the fit at the next safe point."""

    save: bool = False  # memory is running out: write a checkpoint first
    leaks: tuple[Finding, ...] = ()  # those to raise an error for
    message: str = ""
    danger: Standing | None = None  # the limit at stake, on the rank that saw it
