"""Spilling NumPy arrays: each is replaced in its containers, so every reference must be known."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from memguard.atomic import Check, commit, expect, holds
from memguard.fixes.spill.blocks import SMALLEST, Block, Obstacle
from memguard.fixes.spill.references import Held, enclosing_tuples, rebuilt
from memguard.fixes.spill.segments import Segment
from memguard.fixes.spill.tensors import Tensors
from memguard.introspect import is_a

# A tuple is rebuilt once for each array in it.
_LONGEST_TUPLE = 2048


class Arrays:
    noun = "array"

    def __init__(
        self, numpy: Any, tensors: Tensors | None, is_spilled: Callable[[int], bool]
    ) -> None:
        self.value_type: type = numpy.ndarray
        self._tensors = tensors
        self._is_spilled = is_spilled

    def screen(self, value: Any) -> Obstacle | None:
        if not self._is_plain(value):
            return Obstacle.EXOTIC
        if value.dtype.hasobject:
            return Obstacle.OBJECTS
        owner = value
        while self._is_plain(owner) and not owner.flags.owndata:
            owner = owner.base
        if self._is_plain(owner) and owner.base is None:
            return Obstacle.SMALL if owner.nbytes < SMALLEST else None
        if self._tensors and is_a(owner, self._tensors.value_type):
            return self._tensors.screen(owner)
        return Obstacle.SPILLED if self._is_spilled(_address(value)) else Obstacle.BORROWED

    def blocks(self, values: list[Held]) -> list[Block]:
        by_id = {id(held.value): held for held in values}
        bases: dict[Held, Held] = {}
        pending = list(values)
        while pending:
            view = pending.pop()
            if self._is_plain(view.value) and (base := view.value.base) is not None:
                if id(base) not in by_id:
                    by_id[id(base)] = Held(base)
                    pending.append(by_id[id(base)])
                bases[view] = by_id[id(base)]
                bases[view].views += 1

        families: dict[Held, list[Held]] = {}
        for held in by_id.values():
            owner = held
            while owner in bases:
                owner = bases[owner]
            families.setdefault(owner, []).append(held)
        found = set(values)
        return [self._block(owner, family, found) for owner, family in families.items()]

    def _is_plain(self, value: object) -> bool:
        return type(value) is self.value_type

    def _block(self, owner: Held, family: list[Held], found: set[Held]) -> Block:
        members = [held for held in family if held in found]
        if self._tensors is None or self._is_plain(owner.value):
            return _ArrayBlock(members, family, owner, (_address(owner.value), owner.value.nbytes))
        return _TensorBackedBlock(members, family, owner, self._tensors)


class _ArrayBlock:
    """``family`` is the members, and the bases that stay alive only for their sake."""

    def __init__(
        self, members: list[Held], family: list[Held], owner: Held, span: tuple[int, int]
    ) -> None:
        self.address, self.size = span
        self._owner = owner
        self.members = members
        self._family = family

    def obstacle(self) -> Obstacle | None:
        tuples = enclosing_tuples(self.members)
        if any(tuple.__len__(held.value) > _LONGEST_TUPLE for held in tuples):
            return Obstacle.LONG_TUPLE
        return None if holds(self._expect_no_aliases(tuples)) else Obstacle.SHARED

    def move(self, segment: Segment, offset: int, unchanged: Check) -> bool:
        tuples = enclosing_tuples(self.members)
        copies = {id(held.value): self._copy(held.value, segment, offset) for held in self.members}
        for held in tuples:
            copies[id(held.value)] = rebuilt(held.value, copies)
        replaced = {held: copies[id(held.value)] for held in self.members + tuples}
        checks = [check for held in replaced for check in held.expect_in_place()]
        changes = [change for held, copy in replaced.items() for change in held.overwrite(copy)]
        checks += [*self._expect_no_aliases(tuples), self._expect_size(), unchanged]
        if not commit(checks, changes):
            return False
        # Other blocks may have arrays in the same tuples.
        for held in tuples:
            held.value = replaced[held]
        return True

    def _expect_no_aliases(self, tuples: list[Held]) -> list[Check]:
        return [
            *(held.expect_strangers(0) for held in self._family + tuples),
            *(expect(0, h, attrgetter("value"), weakref.getweakrefcount) for h in self._family),
        ]

    def _expect_size(self) -> Check:
        return expect(self.size, self._owner, attrgetter("value.nbytes"))

    def _copy(self, array: Any, segment: Segment, offset: int) -> object:
        start = offset + _address(array) - self.address
        copy = type(array)(array.shape, array.dtype, segment.memory, start, array.strides)
        copy.flags.writeable = array.flags.writeable
        return copy


class _TensorBackedBlock(_ArrayBlock):
    """Arrays from ``tensor.numpy()``, which may move once nothing else reads the storage."""

    def __init__(
        self, members: list[Held], family: list[Held], tensor: Held, tensors: Tensors
    ) -> None:
        self._storages = tensors.storages
        self._storage = Held(tensor.value.untyped_storage())
        address = self._storages.address(self._storage.value)
        super().__init__(members, family, tensor, (address, self._storage.value.nbytes()))

    def _expect_no_aliases(self, tuples: list[Held]) -> list[Check]:
        return [
            *super()._expect_no_aliases(tuples),
            self._storages.expect_users(self._storage.value, 1),
            self._storages.expect_uses(self._owner, views=0),
            self._storage.expect_strangers(self._storages.idle_handle_references()),
        ]

    def _expect_size(self) -> Check:
        return expect(self.size, self._storage, attrgetter("value"), methodcaller("nbytes"))


def _address(array: Any) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
