"""What torch and NumPy each have to answer about the memory below a holder."""

from __future__ import annotations

from enum import Enum
from typing import Protocol

from memguard.fixes.spill.references import Held
from memguard.fixes.spill.segments import Segment
from memguard.interpreter.atomic import Check
from memguard.records.units import KIB

# The objects around a smaller value outweigh its bytes.
SMALLEST = KIB


class Obstacle(Enum):
    """Why a value stays in memory, worded to follow ``3 tensors``."""

    SPILLED = "already on disk"
    SMALL = f"under {SMALLEST // KIB} KiB"
    PROTECTED = "in use by the run"
    SHARED = "also referred to from elsewhere"
    BUSY = "in use by another thread"
    GRAD = "with requires_grad"
    DEVICE = "on a device other than the cpu"
    BORROWED = "in shared, pinned or borrowed memory"
    EXOTIC = "of a subclass or a special layout"
    OBJECTS = "holding Python objects"
    ADDRESSED = "of a holder whose addresses the program keeps"
    TENSORFLOW = "whose memory only TensorFlow can move"
    JAX = "whose memory only JAX can move"
    OLD_TORCH = "whose storage this version of torch cannot exchange"
    OLD_NUMPY = "whose memory this version of NumPy cannot exchange"


class Allocation(Protocol):
    """One allocation, with all the values found that read from it."""

    address: int
    size: int
    members: list[Held]

    def obstacle(self) -> Obstacle | None: ...

    def move(self, segment: Segment, offset: int, unchanged: Check) -> bool:
        """Point the members at their copy, provided nothing has changed since it was written."""


class Library(Protocol):
    noun: str
    value_type: type

    def screen(self, value: object) -> Obstacle | None:
        """What rules the value out on its own. Runs for every value at every call: be quick."""

    def blocks(self, values: list[Held]) -> list[Allocation]:
        """Group values that passed the screen by allocation."""
