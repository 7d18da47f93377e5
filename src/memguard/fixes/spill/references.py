"""Who refers to a value, and how to make them refer to another."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from memguard.atomic import Change, Check, expect

# One from the ``Held``, and one as the argument of ``sys.getrefcount``. Calling that through
# ``map`` keeps the second from depending on the interpreter's version.
_OWN_REFERENCES = 2
_VALUE = attrgetter("value")


class Slot(NamedTuple):
    """A place that can be overwritten: ``read(*place)`` and ``write(*place, value)``."""

    read: Callable[[Any, Any], object]
    write: Callable[[Any, Any, Any], None]
    place: tuple[object, object]


@dataclass(eq=False, slots=True)
class Held:
    """A tensor, array or tuple, with the references to it that were found.

    ``value`` must be memguard's only reference whenever references are counted.
    """

    value: Any
    slots: list[Slot] = field(default_factory=list)
    tuples: list[Held] = field(default_factory=list)
    views: int = 0

    def strangers(self) -> int:
        """How many references are not accounted for."""
        return next(map(sys.getrefcount, map(_VALUE, [self]))) - self._known()

    def expect_strangers(self, number: int) -> Check:
        return expect(self._known() + number, self, _VALUE, sys.getrefcount)

    def expect_in_place(self) -> list[Check]:
        return [
            expect(id(self.value), key, partial(read, container), id)
            for read, _, (container, key) in self.slots
        ]

    def overwrite(self, value: object) -> list[Change]:
        return [partial(write, *place, value) for _, write, place in self.slots]

    def _known(self) -> int:
        return _OWN_REFERENCES + len(self.slots) + len(self.tuples) + self.views


def enclosing_tuples(members: list[Held]) -> list[Held]:
    """Every tuple that must be rebuilt to replace the members, inner ones first."""
    outer_first: list[Held] = []
    seen: set[Held] = set()
    path = [(member, iter(member.tuples)) for member in members]
    while path:
        held, parents = path[-1]
        parent = next(parents, None)
        if parent is None:
            path.pop()
            if held in seen:
                outer_first.append(held)
        elif parent not in seen:
            seen.add(parent)
            path.append((parent, iter(parent.tuples)))
    return outer_first[::-1]


def rebuilt(old: tuple[object, ...], replacements: dict[int, object]) -> tuple[object, ...]:
    """A tuple of the same class, with the items whose ids are in ``replacements`` exchanged."""
    items = [replacements.get(id(item), item) for item in tuple.__iter__(old)]
    return tuple.__new__(type(old), items)
