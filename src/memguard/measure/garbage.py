"""Memory that no variable holds, found without collecting it: a collection runs finalizers."""

from __future__ import annotations

import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import chain, compress, repeat, starmap
from operator import eq, gt, sub
from types import FunctionType, MethodType
from typing import Any

from memguard.measure.catalogue import Catalogue
from memguard.observations import Garbage, Orphans
from memguard.records import HOST

_MOST_YOUNG = 30_000
_HUGE = 100_000
_CONTAINERS = {id(cls) for cls in (list, tuple, dict, set, deque, defaultdict, OrderedDict)}
_CALLBACKS = {id(FunctionType), id(MethodType)}
_OUR_REFERENCES = 2  # the list of objects, and the argument of getrefcount


class Scan:
    """The collector's own reasoning, applied to its tracked objects without acting on it.

    An object with more references than the scanned objects account for is held from outside.
    What no such object leads to is garbage. Leaving an object out can only hide garbage.
    """

    def __init__(self, catalogue: Catalogue, *, young_only: bool) -> None:
        self._catalogue = catalogue
        objects = _tracked_objects(young_only)
        outer, inner = _count_references(objects)
        held = list(compress(objects, map(gt, outer, repeat(0))))
        self._dead = _unreached(objects, held)
        # Only some types: this very object is unreferenced too, and keeping it would make a cycle.
        unreferenced = [] if young_only else list(compress(objects, map(eq, inner, repeat(0))))
        self._ownerless = [obj for obj in unreferenced if catalogue.of(obj).reader.array]
        self.callbacks = [obj for obj in unreferenced if id(type(obj)) in _CALLBACKS]
        """Functions and methods that only native code refers to."""

    def garbage(self, counted: set[int]) -> Garbage:
        """Size the garbage, leaving out the storages in ``counted``, which have owners."""
        sizes: Counter[str] = Counter({HOST: 0})
        telling: Counter[str] = Counter()
        catalogue, models = self._catalogue, 0
        pending, seen = list(self._dead), set(map(id, self._dead))
        while pending:
            obj = pending.pop()
            layout = catalogue.of(obj)
            parts = gc.get_referents(obj)  # first: sizing may move attributes into a new dict
            if layout.reader.array:
                _add_tensor(sizes, obj, catalogue, counted)
            else:
                sizes[HOST] += layout.size(obj)
            models += layout.reader.model
            if layout.user or layout.reader.model or layout.native:
                telling[layout.name] += 1000 if layout.user else 1
            for part in parts:
                # Arrays, and containers of nothing else, are invisible to the collector.
                if not gc.is_tracked(part) and id(part) not in seen and sys.getrefcount(part) <= 4:
                    seen.add(id(part))
                    pending.append(part)
        types = tuple(name for name, _ in telling.most_common(3))
        return Garbage(sizes.total(), sizes.most_common(1)[0][0], len(self._dead), models, types)

    def orphans(self, counted: set[int]) -> Orphans:
        sizes: Counter[str] = Counter()
        catalogue, tensors, gradient_graphs = self._catalogue, 0, 0
        for obj in self._ownerless:
            array = catalogue.of(obj).reader.array
            if array and _add_tensor(sizes, obj, catalogue, counted):
                tensors += 1
                gradient = array.gradient(obj) if array.gradient else None
                gradient_graphs += bool(
                    gradient is not None and array.graph and array.graph(gradient)
                )
        return Orphans(sizes.total(), tensors, gradient_graphs)


class InheritedGarbage:
    """Young garbage from before the run, such as the model of a notebook cell's last execution."""

    def __init__(self) -> None:
        self._size = self._collections = 0

    def measure(self) -> None:
        with Catalogue().reading() as catalogue:
            self._size = Scan(catalogue, young_only=True).garbage(set()).likely_size
            self._collections = _collections_of_the_young()

    @property
    def size(self) -> int:
        """How much of it may still be there."""
        return self._size if _collections_of_the_young() == self._collections else 0


def _collections_of_the_young() -> int:
    """Those that take in both young generations."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _tracked_objects(young_only: bool) -> list[Any]:
    if not young_only:
        objects = gc.get_objects()
    elif gc.get_count()[0] < _MOST_YOUNG:
        objects = gc.get_objects(0) + gc.get_objects(1)
    else:
        objects = []
    return [o for o in objects if id(type(o)) not in _CONTAINERS or len(o) < _HUGE]


def _count_references(objects: list[Any]) -> tuple[list[int], list[int]]:
    """For each object, the references to it from outside the list, and those from inside.

    Holding all their referents raises each count by the references from inside. The three steps
    run in one native call, so that no other thread changes a count in between.
    """
    counts: list[Any] = list(
        chain(
            map(sys.getrefcount, objects),
            starmap(gc.get_referents, [objects]),
            map(sys.getrefcount, objects),
        )
    )
    total = counts[: len(objects)]
    inner = list(map(sub, counts[len(objects) + 1 :], total))
    return list(map(sub, map(sub, total, inner), repeat(_OUR_REFERENCES))), inner


def _unreached(objects: list[Any], held: list[Any]) -> list[Any]:
    waiting = dict.fromkeys(map(id, objects), True)
    while held:
        newly_reached = compress(held, map(waiting.pop, map(id, held), repeat(False)))
        held = list(filter(gc.is_tracked, gc.get_referents(*newly_reached)))
    return list(compress(objects, map(waiting.__contains__, map(id, objects))))


def _add_tensor(sizes: Counter[str], tensor: Any, catalogue: Catalogue, counted: set[int]) -> bool:
    array = catalogue.of(tensor).reader.array
    assert array is not None
    gradient = array.gradient(tensor) if array.gradient else None
    blocks = [*array.blocks(tensor), *(() if gradient is None else array.blocks(gradient))]
    new = [block for block in blocks if block[0] not in counted]
    for address, device, size in new:
        counted.add(address)
        sizes[device] += size
    return bool(new)
