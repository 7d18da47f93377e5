"""The shapes of the batches that the program draws."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from memguard.interpreter import signals
from memguard.interpreter.introspect import instance_dict, is_a
from memguard.measure.counters.reader import high_water_marks
from memguard.measure.walk.catalogue import Catalogue
from memguard.records.observations import Shapes
from memguard.records.scene import BatchHistory

_MOST_PARTS = 8
_MOST_SHAPES = 4
_Shape = tuple[int, ...]


class BatchShapes:
    """A few microseconds for each. Only one that sets a record costs a reading of the peaks."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Of the source of the latest batch: with that one, and as it was for the one before.
        self.histories: tuple[BatchHistory, ...] = ()
        # By device: the last record that raised its peak, and what they have added in all.
        self.raisers: dict[str, tuple[_Shape, int]] = {}
        self._by_source: dict[Hashable, BatchHistory] = {}
        self._records: dict[Hashable, dict[str, int]] = {}  # the peaks before one

    def note(self, batch: object, source: Hashable) -> None:
        before = self._by_source.get(source) or BatchHistory(earlier=-1)
        if marks := self._records.pop(source, None):
            for device, mark in _marks().items():
                if (rise := mark - marks.get(device, mark)) > 0:
                    self.raisers[device] = (
                        before.latest,
                        self.raisers.get(device, ((), 0))[1] + rise,
                    )
        name, shape = max(_shapes(batch), key=lambda part: _size(part[1]), default=("", ()))
        largest = max(before.largest, before.latest, key=_size)
        now = self._by_source[source] = BatchHistory(name, shape, largest, before.earlier + 1)
        self.histories = now, before
        # The first two also bring gradients and the optimizer's state.
        if now.earlier > 1 and _size(shape) > _size(largest):
            self._records[source] = _marks()


OF_THIS_PROCESS = BatchShapes()


def shapes_in(batch: object) -> Shapes:
    """The shapes of the first few tensors in a batch, of any library. It takes a turn."""
    shapes = []
    with Catalogue().reading("shapes") as catalogue:
        pending = [batch]
        for obj in pending:
            layout = catalogue.of(obj)
            if layout.reader.array:
                shapes.append(layout.reader.array.shape(obj))
            elif len(pending) < 8 * _MOST_SHAPES and not is_a(obj, type):
                edges = layout.container.sample(obj, 8)[0] if layout.container else []
                pending += [child for _, child in edges or layout.edges(obj, 0)][:16]
    return tuple(shapes[:_MOST_SHAPES])


def _marks() -> dict[str, int]:
    """This runs in the program's own call, which must not fail for it."""
    with signals.deferred(), suppress(Exception):
        return high_water_marks()
    return {}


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
