"""Finding the tensors and arrays below a holder, and every reference to them on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from memguard.fixes.base import Protected
from memguard.fixes.spill import containers
from memguard.fixes.spill.blocks import Library, Obstacle
from memguard.fixes.spill.bookmarks import LONG, Marks
from memguard.fixes.spill.containers import Contents, Reference
from memguard.fixes.spill.references import Held
from memguard.interpreter.introspect import class_name, class_package, derives, mro

_IMMOVABLE = {
    ("tensorflow", "Tensor"): ("tensor", Obstacle.TENSORFLOW),
    ("tensorflow", "Variable"): ("tensor", Obstacle.TENSORFLOW),
    ("jax", "Array"): ("array", Obstacle.JAX),
    ("jaxlib", "ArrayImpl"): ("array", Obstacle.JAX),
}
_TOO_COMMON_TO_COUNT = (Obstacle.SPILLED, Obstacle.SMALL)
_HOLDERS = 0  # stands for their list among the marks
_READ_AT_A_TIME = 512
_ENTRIES_PER_VALUE = 8  # that a slice may read on its way


class _Kind(NamedTuple):
    cls: type  # held so that its id is not reused
    library: Library | None
    immovable: tuple[str, Obstacle] | None
    layout: Contents | None


class Slice:
    """A stretch of a holder with at most ``limit`` values, from where ``marks`` say.

    ``found`` holds the values worth a closer look, and ``left`` counts those ruled out.
    """

    def __init__(
        self, libraries: list[Library], protected: Protected, marks: Marks, limit: int
    ) -> None:
        self.found: dict[Library, list[Held]] = {library: [] for library in libraries}
        self.left: Counter[tuple[str, Obstacle]] = Counter()
        self.passed_over: set[Obstacle] = set()
        self.marks = dict(marks)
        self._values_left, self._entries_left = limit, limit * _ENTRIES_PER_VALUE
        self._protected = protected
        self._kinds: dict[int, _Kind] = {}
        self._seen: dict[int, Held | None] = {}

    def read(self, holders: list[object]) -> bool:
        """Returns whether it came to the end."""
        path = [self._holders(holders)]
        while path:
            for value, place in path[-1]:
                is_new = id(value) not in self._seen and id(type(value)) not in containers.SCALARS
                # Going back down to where the last slice ended is free, however deep that is.
                self._entries_left -= id(value) not in self.marks
                if is_new and min(self._values_left, self._entries_left) <= 0:
                    self._seen.clear()
                    return False
                below = self._visit(value) if is_new else None
                if place and (held := self._seen.get(id(value))):
                    held.places.append(place)
                if below is not None:
                    path.append(below)
                    break
            else:
                path.pop()
        self._seen.clear()
        return True

    def _holders(self, holders: list[object]) -> Iterator[Reference]:
        for holder in holders[self.marks.setdefault(_HOLDERS, 0) :]:
            yield holder, None
            self.marks[_HOLDERS] += 1
        del self.marks[_HOLDERS]

    def _visit(self, value: object) -> Iterator[Reference] | None:
        """Take note of a value, and return its entries if it is to be entered."""
        kind = self._kind(type(value))
        self._seen[id(value)] = None
        if id(value) in self._protected.objects:
            self.passed_over.add(Obstacle.PROTECTED)
        elif kind.immovable:
            self.left[kind.immovable] += 1
        elif kind.library:
            self._consider(value, kind.library)
        elif kind.layout:
            return self._entries(value, kind.layout)
        return None

    def _entries(self, obj: object, layout: Contents) -> Iterator[Reference]:
        """The mark moves past an entry only once all below it has been read."""
        key, length = id(obj), layout.length(obj)
        start = self.marks[key] = mark if (mark := self.marks.get(key, 0)) <= length else 0
        for read in layout.parts:
            yield from read(obj)
        for position in range(start, length, _READ_AT_A_TIME):
            for entry in layout.items(obj, position, _READ_AT_A_TIME):
                yield entry
                self.marks[key] += 1
        if length < LONG:
            del self.marks[key]

    def _consider(self, value: object, library: Library) -> None:
        obstacle = library.screen(value)
        if obstacle is None:
            self._values_left -= 1
            self._seen[id(value)] = held = Held(value)
            self.found[library].append(held)
        elif obstacle in _TOO_COMMON_TO_COUNT:
            self.passed_over.add(obstacle)
        else:
            self.left[library.noun, obstacle] += 1

    def _kind(self, cls: type) -> _Kind:
        if id(cls) not in self._kinds:
            library = next((lib for lib in self.found if derives(cls, lib.value_type)), None)
            names = ((class_package(base), class_name(base)) for base in mro(cls))
            immovable = next((_IMMOVABLE[name] for name in names if name in _IMMOVABLE), None)
            self._kinds[id(cls)] = _Kind(cls, library, immovable, containers.layout(cls))
        return self._kinds[id(cls)]
