"""The shapes of the batches that the program draws, at a few microseconds each."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from memguard.interpreter.introspect import instance_dict, is_a
from memguard.measure.counters.reader import high_water_marks
from memguard.records.redaction import is_name
from memguard.records.scene import BatchHistory

_MOST_PARTS = 8
_Shape = tuple[int, ...]


@dataclass
class _Source:
    name: str = ""
    latest: _Shape = ()
    largest: _Shape = ()
    earlier: int = -1
    marks: dict[str, int] | None = None  # before the latest, if that is the largest so far


class BatchShapes:
    """Only a batch that sets a record costs a reading, of the peaks before and after it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._sources: dict[Hashable, _Source] = {}
        self._current = _Source()
        # By device: the last such batch that raised its peak, and what they have added in all.
        self.raisers: dict[str, tuple[_Shape, int]] = {}

    def note(self, batch: object, source: Hashable) -> None:
        this = self._current = self._sources.setdefault(source, _Source())
        if this.marks is not None:
            for device, mark in high_water_marks().items():
                if (rise := mark - this.marks.get(device, mark)) > 0:
                    self.raisers[device] = this.latest, self.raisers.get(device, ((), 0))[1] + rise
        this.largest = max(this.largest, this.latest, key=_size)
        this.name, this.latest = max(_shapes(batch), key=lambda p: _size(p[1]), default=("", ()))
        this.earlier += 1
        # The first two also bring gradients and the optimizer's state.
        is_record = this.earlier > 1 and _size(this.latest) > _size(this.largest)
        this.marks = high_water_marks() if is_record else None

    @property
    def history(self) -> BatchHistory:
        """Of the source that gave the latest batch."""
        this = self._current
        name = this.name if is_name(this.name) else ""
        return BatchHistory(name, this.latest, this.largest, max(0, this.earlier))


OF_THIS_PROCESS = BatchShapes()


def _size(shape: _Shape) -> int:
    return math.prod(shape) if shape else 0


def _shapes(batch: Any, name: str = "", depth: int = 2) -> Iterator[tuple[str, _Shape]]:
    """Of torch's tensors, the only ones that a hook or a loader shows. It runs no user code."""
    torch = sys.modules.get("torch")
    if torch and type(batch) is torch.Tensor:
        with torch._C.DisableTorchFunction():
            yield name, () if batch.is_nested else tuple(batch.shape)
    elif depth and (base := next((cls for cls in (list, tuple) if is_a(batch, cls)), None)):
        for part in islice(base.__iter__(batch), _MOST_PARTS):
            yield from _shapes(part, name, depth - 1)
    elif depth:
        table = batch if is_a(batch, dict) else instance_dict(batch)
        for key, part in list(islice(dict.items(table), _MOST_PARTS)):
            yield from _shapes(part, key if type(key) is str else name, depth - 1)
