"""Memory that no variable holds, found without collecting it: a collection runs finalizers."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from itertools import chain, compress, filterfalse, repeat, starmap
from operator import eq, gt, not_, or_, sub
from types import FunctionType, MethodType
from typing import Any

from memguard.interpreter import turns
from memguard.interpreter.introspect import by_type
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.tracked import list_instances, list_tracked
from memguard.records import HOST
from memguard.records.observations import Garbage, Orphans
from memguard.runtimes.base import stride_for

SKIPPED = "other threads run without a GIL, so garbage was not looked for"

_MOST_YOUNG = 30_000
_MOST_SIZED = 10_000  # dead objects of one type; more are sized from a sample
_MOST_LOOSE = 200_000  # references from garbage to objects that the collector does not track
_ORPHANS_AMONG = 40_000  # the same number of newest objects in every scan, so that scans compare
_MOST_BLOCKS = 3_000_000  # in a heap that is looked through whole for them, in a tenth of a second
_CALLBACKS = {id(FunctionType), id(MethodType)}
_REGISTRIES = {id(list), id(tuple)}
# The list of objects, and the argument of getrefcount. Called through ``map``, it counts the same
# on every version of Python.
_OUR_REFERENCES = 2


class Scan:
    """The collector's own reasoning, applied to its newest objects without acting on it.

    An object with more references than the scanned objects account for is held from outside.
    What no such object leads to is garbage. Leaving an object out can only hide garbage.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        *,
        young_only: bool,
        most: int = _MOST_YOUNG,
        ownerless: bool = False,
    ) -> None:
        self._catalogue = catalogue
        objects: list[Any] = []
        self.is_whole = False
        if turns.others_can_wait():
            objects, self.is_whole = list_tracked(most, young_only=young_only)
        else:
            turns.note_skipped(SKIPPED)
        self.objects = len(objects)
        outer, inner = _count_references(objects)
        # With no reference at all, an object is in no cycle: the list alone has kept it.
        held = list(compress(objects, map(or_, map(gt, outer, repeat(0)), map(not_, inner))))
        self._dead = _unreached(objects, held)
        listed = (objects, inner) if ownerless and not young_only else ([], [])
        self.ownerless = Ownerless(catalogue, *listed)

    def garbage(self, counted: set[int]) -> Garbage:
        """Size the garbage, leaving out the storages in ``counted``, which have owners."""
        sizes: Counter[str] = Counter({HOST: 0})
        telling: Counter[str] = Counter()
        catalogue, models, natives = self._catalogue, 0, 0
        # The loose parts come first: sizing may move an object's attributes into a new dict.
        for group in by_type([*_loose_parts(self._dead), *self._dead]):
            layout, sample = catalogue.of(group[0]), group[:: stride_for(len(group), _MOST_SIZED)]
            if layout.reader.array:
                sampled: Counter[str] = Counter()
                for tensor in sample:
                    _add_tensor(sampled, tensor, catalogue, counted)
            else:
                sampled = Counter({HOST: sum(map(layout.size, sample))})
            sizes.update({d: size * len(group) // len(sample) for d, size in sampled.items()})
            models += layout.reader.model * len(group)
            natives += layout.native * len(group)
            if layout.user or layout.reader.model or layout.native:
                telling[layout.name] += len(group) * (1000 if layout.user else 1)
        types = tuple(name for name, _ in telling.most_common(3))
        device = sizes.most_common(1)[0][0]
        dead = len(self._dead)
        is_sample = not self.is_whole and 2 * dead > self.objects
        return Garbage(
            sizes.total(), device, dead, models, types, natives=natives, is_sample=is_sample
        )


class Ownerless:
    """The tensors, functions and methods that only native code refers to."""

    def __init__(self, catalogue: Catalogue, objects: list[Any], referrers: list[int]) -> None:
        self._catalogue = catalogue
        self.callbacks = _callbacks_among(list(compress(objects, map(not_, referrers))))
        newest = compress(objects[:_ORPHANS_AMONG], map(not_, referrers))
        self._tensors = [obj for obj in newest if catalogue.of(obj).reader.array]
        types = [cls for runtime in catalogue.runtimes for cls in runtime.natively_held()]
        if objects and types and sys.getallocatedblocks() < _MOST_BLOCKS:
            tensors = {id(each): each for each in list_instances(types, _ORPHANS_AMONG)}
            for known in tensors.keys() & map(id, compress(objects, referrers)):
                del tensors[known]
            self._tensors += tensors.values()

    def orphans(self, counted: set[int]) -> Orphans:
        sizes: Counter[str] = Counter()
        catalogue, tensors, gradient_graphs = self._catalogue, 0, 0
        for obj in self._tensors:
            array = catalogue.of(obj).reader.array
            if array and _add_tensor(sizes, obj, catalogue, counted):
                tensors += 1
                if array.gradients and array.graph:
                    gradient_graphs += any(map(array.graph, array.gradients([obj])))
        return Orphans(sizes.total(), tensors, gradient_graphs)


class InheritedGarbage:
    """Young garbage from before the run, such as the model of a notebook cell's last execution."""

    def __init__(self) -> None:
        self._size = self._collections = 0

    def measure(self) -> None:
        with Catalogue().reading("young garbage") as catalogue:
            self._size = Scan(catalogue, young_only=True).garbage(set()).likely_size
            self._collections = _collections_of_the_young()

    @property
    def size(self) -> int:
        """How much of it may still be there."""
        return self._size if _collections_of_the_young() == self._collections else 0


def _collections_of_the_young() -> int:
    """Those that take in both young generations."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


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


def _loose_parts(dead: list[Any]) -> list[Any]:
    """What only the dead refer to and the collector cannot see: arrays, and containers of them."""
    loose: list[Any] = []
    while dead and len(loose) < _MOST_LOOSE:
        parts = list(filterfalse(gc.is_tracked, gc.get_referents(*dead)))
        del parts[_MOST_LOOSE:]
        owners = Counter(map(id, parts))
        dead = list(dict(zip(map(id, parts), parts, strict=True)).values())
        del parts
        references = map(sub, map(sys.getrefcount, dead), repeat(_OUR_REFERENCES))
        dead = list(compress(dead, list(map(eq, references, owners.values()))))
        loose += dead
    return loose


def _callbacks_among(unreferenced: list[Any]) -> list[Any]:
    """Native code holds them itself or, like ``atexit`` in Python 3.14, in a list of tuples."""
    found = [obj for obj in unreferenced if id(type(obj)) in _CALLBACKS]
    for _ in range(2):
        registries = [obj for obj in unreferenced if id(type(obj)) in _REGISTRIES]
        unreferenced = gc.get_referents(*(r for r in registries if len(r) < _MOST_SIZED))
        found += [obj for obj in unreferenced if id(type(obj)) in _CALLBACKS]
    return found


def _add_tensor(sizes: Counter[str], tensor: Any, catalogue: Catalogue, counted: set[int]) -> bool:
    array = catalogue.of(tensor).reader.array
    assert array is not None
    gradients = array.gradients([tensor]) if array.gradients else []
    blocks = [block for each in (tensor, *gradients) for block in array.blocks(each)]
    new = [block for block in blocks if block[0] not in counted]
    for address, device, size in new:
        counted.add(address)
        sizes[device] += size
    return bool(new)
