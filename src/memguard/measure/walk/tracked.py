"""A bounded list of the objects that the collector tracks, newest first.

What a run leaves behind is newer than the libraries that it imported, so the old end of a large
heap can be left out.
"""

from __future__ import annotations

import gc
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, repeat, starmap
from operator import is_, is_not, itemgetter
from typing import Any

from memguard.interpreter import atomic
from memguard.measure.walk.containers import container_for

_LOT = 1024
_HUGE = 100_000  # entries; reading such a container would touch every one of them
_REFERENCES_PER_OBJECT = 6  # that there is room for; the average is about three
_HAS_GENERATIONS = not sysconfig.get_config_var("Py_GIL_DISABLED")
BYTES_PER_LISTED = 9 if _HAS_GENERATIONS else 24


def list_tracked(most: int, *, young_only: bool) -> tuple[list[Any], bool]:
    """The objects, and whether they are all that there are.

    Listing the old generation takes ``BYTES_PER_LISTED`` for each, whatever ``most`` is.
    """
    generations: tuple[int | None, ...] = (0, 1) if young_only else (0, 1, 2)
    if not _HAS_GENERATIONS:
        generations = () if young_only else (None,)
    elif young_only and gc.get_count()[0] > most:  # the collector is switched off
        generations = ()
    listed: list[Any] = []
    is_all = not young_only
    for generation in generations:
        if (room := most - len(listed)) > 0:
            newest, is_whole = _newest_but_tuples(generation, room)
            listed += newest
            is_all = is_all and is_whole
            newest.clear()
    objects, is_whole = _with_tuples(listed, most)
    listed.clear()
    return objects, is_all and is_whole


def list_instances(types: Iterable[type], most: int) -> list[Any]:
    """The last of exactly these types, wherever they are.

    A full collection puts what native code holds before all that it leads to, however new it is.
    """
    return list_by_type(id, set(map(id, types)).__contains__)[-most:]


def instances_of(cls: type) -> list[Any]:
    """All in the process."""
    return list_by_type(partial(type.__subclasscheck__, cls))


def list_by_type(*tests: Callable[[Any], object]) -> list[Any]:
    """Those whose type, passed through each of these native functions in turn, gives true.

    In one native call: no other thread may run while a list of all objects exists.
    """
    everything: list[Any] = []
    found: list[Any] = []
    is_wanted: Iterable[object] = map(type, everything)
    for test in tests:
        is_wanted = map(test, is_wanted)
    try:
        atomic.commit(
            [],
            [
                partial(everything.extend, chain.from_iterable(starmap(gc.get_objects, [()]))),
                partial(found.extend, compress(everything, is_wanted)),
                partial(everything.clear),
            ],
        )
    finally:
        everything.clear()  # it holds itself, and so would keep the whole heap
    return found


def _newest_but_tuples(generation: int | None, most: int) -> tuple[list[Any], bool]:
    """Another thread may be building a tuple, and fails if anyone else refers to it meanwhile."""
    newest: list[Any] = []
    kept: list[Any] = []
    count: list[int] = []
    ends = map(itemgetter(slice(None, -most - 1, -1)), map(gc.get_objects, [generation]))
    others = compress(newest, map(is_not, map(type, newest), repeat(tuple)))
    atomic.commit(
        [],
        [
            partial(newest.extend, chain.from_iterable(ends)),
            partial(count.extend, map(len, [newest])),
            partial(kept.extend, others),
            partial(newest.clear),
        ],
    )
    return kept, count[0] < most


def _with_tuples(listed: list[Any], most: int) -> tuple[list[Any], bool]:
    """Add the tuples that these objects refer to, which are finished, for as long as there is room.

    Any other tuple is held from outside, and so is what it holds: leaving it out changes nothing.
    """
    objects: list[Any] = []
    known_tuples: set[int] = set()
    lengths_of, references = _length_reader(), most * _REFERENCES_PER_OBJECT
    for lot in _lots(listed):
        while lot:
            if len(objects) > most or references < _LOT:
                return objects, False
            lengths, longest = lengths_of(lot), _HUGE
            while sum(filter(longest.__gt__, lengths)) > references // 2:
                longest //= 2
            lot = list(compress(lot, map(longest.__gt__, lengths)))
            objects += lot
            referents = gc.get_referents(*lot)
            references -= len(referents)
            tuples = compress(referents, map(is_, map(type, referents), repeat(tuple)))
            new = {id(t): t for t in filter(gc.is_tracked, tuples) if id(t) not in known_tuples}
            known_tuples.update(new)
            lot = list(new.values())
    return objects, True


def _lots(objects: list[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(objects), _LOT):
        yield list(filter(partial(is_not, objects), objects[start : start + _LOT]))


def _length_reader() -> Callable[[list[Any]], list[int]]:
    """The number of entries in each container, and at most 1 for any other object."""
    readers: dict[int, Callable[[Any], int]] = {}

    def lengths_of(objects: list[Any]) -> list[int]:
        types = list(map(type, objects))
        kinds = list(map(id, types))
        for kind, cls in dict(zip(kinds, types, strict=True)).items():
            if kind not in readers:
                container = container_for(cls)
                readers[kind] = container.length if container else callable  # native, and harmless
        return [readers[kind](obj) for kind, obj in zip(kinds, objects, strict=True)]

    return lengths_of
