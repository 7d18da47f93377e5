"""Who refers to a value. A reference that is not accounted for may come with its address."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from memguard.interpreter.atomic import Check, expect

# One from the ``Held``, and one as the argument of ``sys.getrefcount``. Calling that through
# ``map`` keeps the second from depending on the interpreter's version.
_OWN_REFERENCES = 2
_VALUE = attrgetter("value")


class Place(NamedTuple):
    """Where a value was found: ``read(container, key)`` gives it, natively."""

    read: Callable[[Any, Any], object]
    container: object
    key: object


@dataclass(eq=False, slots=True)
class Held:
    """A tensor or array, with the references to it that were found.

    ``value`` must be memguard's only reference whenever references are counted.
    """

    value: Any
    places: list[Place] = field(default_factory=list)
    views: int = 0

    def strangers(self) -> int:
        """How many references are not accounted for."""
        return next(map(sys.getrefcount, map(_VALUE, [self]))) - self._known()

    def expect_strangers(self, number: int) -> Check:
        return expect(self._known() + number, self, _VALUE, sys.getrefcount)

    def expect_in_place(self) -> list[Check]:
        return [
            expect(id(self.value), key, partial(read, container), id)
            for read, container, key in self.places
        ]

    def _known(self) -> int:
        return _OWN_REFERENCES + len(self.places) + self.views
