"""Memory that no variable holds, found without collecting it: a collection runs finalizers."""

from __future__ import annotations

import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import compress
from operator import gt
from typing import Any

from memguard.measure.catalogue import Catalogue
from memguard.observations import Garbage, Orphans
from memguard.records import HOST

_MOST_YOUNG = 30_000
_HUGE = 100_000
_CHUNK = 20_000
_CONTAINERS = {id(cls) for cls in (list, tuple, dict, set, deque, defaultdict, OrderedDict)}
_OUR_REFERENCES = 2  # the list of objects, and the argument of getrefcount


class Scan:
    """The collector's own reasoning, applied to its tracked objects without acting on it.

    An object with more references than the scanned objects account for is held from outside.
    What no such object leads to is garbage. Leaving an object out can only hide garbage.
    """

    def __init__(self, catalogue: Catalogue, *, young_only: bool) -> None:
        self._catalogue = catalogue
        if not young_only:
            objects = gc.get_objects()
        elif gc.get_count()[0] < _MOST_YOUNG:
            objects = gc.get_objects(0) + gc.get_objects(1)
        else:
            objects = []
        objects = [o for o in objects if id(type(o)) not in _CONTAINERS or len(o) < _HUGE]
        references = [count - _OUR_REFERENCES for count in map(sys.getrefcount, objects)]
        inner = dict.fromkeys(map(id, objects), 0)
        for start in range(0, len(objects), _CHUNK):
            found = map(id, _tracked_referents(objects[start : start + _CHUNK]))
            for key, count in Counter(filter(inner.__contains__, found)).items():
                inner[key] += count
        held = list(compress(objects, map(gt, references, inner.values())))
        # Only tensors: this very object is unreferenced too, and keeping it would make a cycle.
        unreferenced = () if young_only else (obj for obj in held if not inner[id(obj)])
        self._ownerless = [obj for obj in unreferenced if catalogue.of(obj).reader.array]
        for obj in held:
            del inner[id(obj)]
        while held:  # a key leaves ``inner`` as its object is reached
            reached = _tracked_referents(held[-_CHUNK:])
            del held[-_CHUNK:]
            held += [obj for obj in reached if inner.pop(id(obj), None) is not None]
        self._dead = [obj for obj in objects if id(obj) in inner]

    def garbage(self, counted: set[int]) -> Garbage:
        """Size the garbage, leaving out the storages in ``counted``, which have owners."""
        sizes: Counter[str] = Counter({HOST: 0})
        telling: Counter[str] = Counter()
        catalogue, models = self._catalogue, 0
        pending, seen = list(self._dead), set(map(id, self._dead))
        while pending:
            obj = pending.pop()
            layout = catalogue.of(obj)
            if layout.reader.array:
                _add_tensor(sizes, obj, catalogue, counted)
            else:
                sizes[HOST] += layout.size(obj)
            models += layout.reader.model
            if layout.user or layout.reader.model or layout.native:
                telling[layout.name] += 1000 if layout.user else 1
            for part in gc.get_referents(obj):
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


def _tracked_referents(objects: list[Any]) -> Iterator[Any]:
    return filter(gc.is_tracked, gc.get_referents(*objects))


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
