"""How much memory a checkpoint takes while it is written, and on which device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from memguard.records import HOST
from memguard.records.observations import Census

STATE_PER_PARAMETER = 2  # Adam's two moments, assumed until there is a first step
COPIES_PER_SAVE = 2  # it serialises everything into a buffer that grows by copying


@dataclass(frozen=True)
class Saving:
    """Where a framework's save puts its copies."""

    shards: int = 1  # how many ranks' state this process gathers
    clones: bool = False  # it first copies each tensor where it is, to write in the background
    copies: int = COPIES_PER_SAVE  # of all that it writes, on the host at one time
    pieces: Mapping[str, int] = field(default_factory=dict)  # by device: one tensor, or one unit


def save_size(census: Census, saving: Saving, *, has_stepped: bool) -> Counter[str]:
    sizes = Counter(saving.pieces)
    for device, parts in census.breakdown.items():
        to_come = 0 if has_stepped else STATE_PER_PARAMETER * parts.parameters
        state = parts.parameters + parts.buffers + (parts.optimizer_state or to_come)
        sizes[HOST] += saving.copies * state * saving.shards
        sizes[device] += state * saving.clones
    return sizes
