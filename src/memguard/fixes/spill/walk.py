"""Finding the tensors and arrays below a holder, and every reference to them on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from memguard.fixes.base import Protected
from memguard.fixes.spill import containers
from memguard.fixes.spill.blocks import Library, Obstacle
from memguard.fixes.spill.containers import Entry, Reader
from memguard.fixes.spill.references import Held, Slot
from memguard.introspect import class_module, class_name, derives, mro

_IMMOVABLE = {
    ("tensorflow", "Tensor"): ("tensor", Obstacle.TENSORFLOW),
    ("tensorflow", "Variable"): ("tensor", Obstacle.TENSORFLOW),
    ("jax", "Array"): ("array", Obstacle.JAX),
    ("jaxlib", "ArrayImpl"): ("array", Obstacle.JAX),
}
_TOO_COMMON_TO_COUNT = (Obstacle.SPILLED, Obstacle.SMALL)
_SMALL_RECORD = 16


class _Kind(NamedTuple):
    cls: type  # held so that its id is not reused
    library: Library | None
    immovable: tuple[str, Obstacle] | None
    readers: list[Reader]


class Walk:
    """``found`` holds the values worth a closer look, and ``left`` counts those ruled out.

    Past ``limit`` values, the walk goes on only to find more references to the ones it has.
    """

    def __init__(self, libraries: list[Library], protected: Protected, limit: int) -> None:
        self.found: dict[Library, list[Held]] = {library: [] for library in libraries}
        self.left: Counter[tuple[str, Obstacle]] = Counter()
        self.passed_over: set[Obstacle] = set()
        self.room = limit
        self._protected = protected
        self._kinds: dict[int, _Kind] = {}
        self._seen: dict[int, Held | None] = {}

    def run(self, holders: list[object]) -> None:
        path: list[tuple[Held | None, Iterator[Entry]]] = [(None, ((h, None) for h in holders))]
        while path:
            parent, entries = path[-1]
            for value, slot in entries:
                below = self._visit(value) if self._is_new(value) else None
                held = self._seen.get(id(value))
                if held is not None:
                    _credit(held, slot, parent)
                if below is not None:
                    path.append((held, below))
                    break
            else:
                path.pop()
        self._seen.clear()

    def _is_new(self, value: object) -> bool:
        return id(value) not in self._seen and id(type(value)) not in containers.SCALARS

    def _visit(self, value: object) -> Iterator[Entry] | None:
        """Take note of a value, and return its entries if it is to be entered."""
        kind = self._kind(type(value))
        if id(value) in self._protected.objects:
            self.passed_over.add(Obstacle.PROTECTED)
        elif kind.immovable:
            self._leave(value, *kind.immovable)
        elif kind.library:
            self._consider(value, kind.library)
        elif kind.readers:
            entries = chain.from_iterable([read(value) for read in kind.readers])
            head = list(islice(entries, _SMALL_RECORD))
            # Remembering every spilled record would take memory in step with the run's length.
            if len(head) == _SMALL_RECORD or not all(self._is_inert(item) for item, _ in head):
                rebuildable = containers.is_rebuildable(kind.cls)
                self._seen[id(value)] = Held(value) if rebuildable else None
                return chain(head, entries)
        return None

    def _is_inert(self, value: object) -> bool:
        library = self._kind(type(value)).library
        if library is None:
            return id(type(value)) in containers.SCALARS
        obstacle = library.screen(value)
        if obstacle in _TOO_COMMON_TO_COUNT:
            self.passed_over.add(obstacle)
        return obstacle in _TOO_COMMON_TO_COUNT

    def _consider(self, value: object, library: Library) -> None:
        if not self.room:
            return
        obstacle = library.screen(value)
        if obstacle is None:
            self.room -= 1
            self._seen[id(value)] = held = Held(value)
            self.found[library].append(held)
        elif obstacle in _TOO_COMMON_TO_COUNT:
            self.passed_over.add(obstacle)
        else:
            self._leave(value, library.noun, obstacle)

    def _leave(self, value: object, noun: str, obstacle: Obstacle) -> None:
        self._seen[id(value)] = None
        self.left[noun, obstacle] += 1

    def _kind(self, cls: type) -> _Kind:
        if id(cls) not in self._kinds:
            library = next((lib for lib in self.found if derives(cls, lib.value_type)), None)
            names = ((class_module(base).partition(".")[0], class_name(base)) for base in mro(cls))
            immovable = next((_IMMOVABLE[name] for name in names if name in _IMMOVABLE), None)
            self._kinds[id(cls)] = _Kind(cls, library, immovable, containers.readers(cls))
        return self._kinds[id(cls)]


def _credit(held: Held, slot: Slot | None, parent_tuple: Held | None) -> None:
    """A reference that cannot be rewritten is left out, so it counts as a stranger's."""
    if slot is not None:
        held.slots.append(slot)
    elif parent_tuple is not None:
        held.tuples.append(parent_tuple)
