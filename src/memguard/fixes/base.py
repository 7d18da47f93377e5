"""What every fix is given and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Attempt:
    """What a fix did or, if it did nothing, why not. The caller measures the bytes."""

    applied: bool
    note: str
    failed: bool = False  # the machine refused, as a full disk does
    unfinished: bool = False  # it stopped to keep its pause short, and can go on
    left_some: bool = False  # the note names values that it had to leave


@dataclass(frozen=True)
class Protected:
    """What no fix may touch: the live model, its optimizers, the current batch, ``ignore``."""

    objects: frozenset[int] = frozenset()  # ids; a fix neither changes nor enters these
    addresses: frozenset[int] = frozenset()  # where their storages and arrays start
    numbers: tuple[int, ...] = ()  # sorted integers of the program's that may be addresses
