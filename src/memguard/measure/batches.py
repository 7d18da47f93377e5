"""The shapes of the batches that the program draws."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import islice, repeat
from typing import Any

from memguard.interpreter import signals
from memguard.interpreter.introspect import instance_dict, is_a
from memguard.measure.counters.reader import high_water_marks
from memguard.measure.walk.catalogue import Catalogue
from memguard.records.observations import Shapes
from memguard.records.scene import BatchHistory

_MOST_PARTS = 8
_MOST_SHAPES = 4
_DEPTH = 2  # of containers in a batch
_Shape = tuple[int, ...]
_Named = list[tuple[str, _Shape]]


class _Source:
    """The batches of one loader or phase. A run of like ones is only counted."""

    def __init__(self) -> None:
        self.shapes: _Named | None = None  # of the latest
        self.repeats = 0  # of that one
        self.peaks: dict[str, int] = {}  # before it, if it set a record
        self._first = self._before = BatchHistory(earlier=-1)  # of that run, and the batch before

    @property
    def histories(self) -> tuple[BatchHistory, BatchHistory]:
        """With the latest batch, and as it was for the one before."""
        if not (repeats := self.repeats):
            return self._first, self._before
        return self._after(repeats), self._after(repeats - 1)

    def begin_run(self, shapes: _Named) -> BatchHistory:
        before = self.histories[0]
        name, shape = max(shapes, key=lambda part: _size(part[1]), default=("", ()))
        largest = max(before.largest, before.latest, key=_size)
        self._first = BatchHistory(name, tuple(shape), largest, before.earlier + 1)
        self._before, self.shapes, self.repeats = before, shapes, 0
        return self._first

    def _after(self, repeats: int) -> BatchHistory:
        first = self._first
        largest = max(first.largest, first.latest, key=_size) if repeats else first.largest
        return first._replace(largest=largest, earlier=first.earlier + repeats)


class BatchShapes:
    """It runs for every batch. Only one that sets a record costs a reading of the peaks."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # By device: the last record that raised its peak, and what they have added in all.
        self.raisers: dict[str, tuple[_Shape, int]] = {}
        self._sources: dict[Hashable, _Source] = defaultdict(_Source)
        self._latest: _Source | None = None

    @property
    def histories(self) -> tuple[BatchHistory, ...]:
        """Of the source of the latest batch."""
        return self._latest.histories if self._latest else ()

    def note(self, batch: object, key: Hashable) -> None:
        source = self._latest = self._sources[key]
        if source.peaks:
            self._note_peaks(source)
        if (shapes := _shapes(batch)) == source.shapes:
            source.repeats += 1
            return
        now = source.begin_run(shapes)
        # The first two also bring gradients and the optimizer's state.
        if now.earlier > 1 and _size(now.latest) > _size(now.largest):
            source.peaks = _marks()

    def _note_peaks(self, source: _Source) -> None:
        before, source.peaks = source.peaks, {}
        for device, mark in _marks().items():
            if (rise := mark - before.get(device, mark)) > 0:
                _, so_far = self.raisers.get(device, ((), 0))
                self.raisers[device] = source.histories[0].latest, so_far + rise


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


def _shapes(batch: object) -> _Named:
    """Of torch's tensors, the only ones that a hook or a loader shows. It runs no user code."""
    shapes: _Named = []
    if torch := sys.modules.get("torch"):
        with torch._C.DisableTorchFunction():
            _gather(shapes, [("", batch)], torch.Tensor, _DEPTH)
    return shapes


def _gather(shapes: _Named, parts: Iterable[tuple[str, Any]], tensor: Any, depth: int) -> None:
    for name, part in parts:
        if type(part) is tensor:
            shapes.append((name, () if part.is_nested else part.shape))
        elif depth:
            _gather(shapes, _parts(name, part), tensor, depth - 1)


def _parts(name: str, batch: Any) -> Iterable[tuple[str, Any]]:
    if type(batch) is list or type(batch) is tuple:  # by far the usual case
        return zip(repeat(name), batch[:_MOST_PARTS])
    if base := next((cls for cls in (list, tuple) if is_a(batch, cls)), None):
        return zip(repeat(name), islice(base.__iter__(batch), _MOST_PARTS))
    table = batch if is_a(batch, dict) else instance_dict(batch)
    items = list(islice(dict.items(table), _MOST_PARTS))
    return [(key if type(key) is str else name, part) for key, part in items]
