"""What a loader worker reports of itself: plain data, which travels as JSON."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Variable:
    """One holder in a worker."""

    path: str
    size: int
    gain: int = 0
    gains_entries: bool = False
    gains_opaque: bool = False  # native objects, whose size no walk can tell
    is_indexed: bool = False  # its keys are a dataset's indices
    capacity: int | None = None
    location: str | None = None
    function: str | None = None


@dataclass(frozen=True)
class Survey:
    """How a worker's memory has changed since it was first asked. That first answer shows none."""

    allocated: int = 0  # new pages
    copied: int = 0  # pages that it shared with its parent, and no longer does
    grown: Variable | None = None  # the one that has gained most
    inherited: Variable | None = None  # the largest container of Python objects that it reads
    largest: Variable | None = None  # only in the first answer
    cost: int = 0  # private memory that all surveys so far have taken
    failure: str = ""

    @property
    def gain(self) -> int:
        return max(0, self.allocated) + self.copied
