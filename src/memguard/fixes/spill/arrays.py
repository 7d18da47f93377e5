"""Spilling NumPy arrays: each is pointed at the file in place, so every view must be known."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from memguard.fixes.spill import ndarrays
from memguard.fixes.spill.blocks import SMALLEST, Allocation, Obstacle
from memguard.fixes.spill.references import Held
from memguard.fixes.spill.segments import Segment
from memguard.fixes.spill.tensors import Tensors
from memguard.interpreter.atomic import Change, Check, commit, expect, holds
from memguard.interpreter.introspect import is_a
from memguard.runtimes.mapped import is_mapped


class Arrays:
    noun = "array"

    def __init__(self, numpy: Any, tensors: Tensors | None) -> None:
        self.value_type: type = numpy.ndarray
        self._numpy = numpy
        self._is_supported = ndarrays.is_supported(numpy)
        self._tensors = tensors
        self._loans: dict[Segment, ndarrays.Loan] = {}

    def screen(self, value: Any) -> Obstacle | None:
        if not self._is_plain(value):
            return Obstacle.EXOTIC
        if not self._is_supported:
            return Obstacle.OLD_NUMPY
        if value.dtype.hasobject:
            return Obstacle.OBJECTS
        if is_mapped(ndarrays.address(value)):
            return Obstacle.SPILLED
        owner = value
        while self._is_plain(owner) and not owner.flags.owndata:
            owner = owner.base
        if self._is_plain(owner) and owner.base is None and ndarrays.has_handler(owner):
            return Obstacle.SMALL if owner.nbytes < SMALLEST else None
        if self._tensors and is_a(owner, self._tensors.value_type):
            return self._tensors.screen(owner)
        return Obstacle.BORROWED

    def blocks(self, values: list[Held]) -> list[Allocation]:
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

    def _block(self, owner: Held, family: list[Held], found: set[Held]) -> Allocation:
        members = [held for held in family if held in found]
        if self._tensors is None or self._is_plain(owner.value):
            return _ArrayBlock(members, family, owner, self._loan)
        return _TensorBackedBlock(members, family, owner, self._tensors)

    def _loan(self, segment: Segment) -> ndarrays.Loan:
        if segment not in self._loans:
            self._loans = {segment: ndarrays.Loan(self._numpy, segment.memory)}
        return self._loans[segment]


class _Family:
    """The arrays that read one allocation: the members, and the bases that live for their sake."""

    address: int
    size: int

    def __init__(self, members: list[Held], family: list[Held], arrays: list[Held]) -> None:
        self.members = members
        self._family = family
        self._arrays = arrays

    def obstacle(self) -> Obstacle | None:
        return None if holds(self._expect_no_aliases()) else Obstacle.SHARED

    def _expect_no_aliases(self) -> list[Check]:
        """A memoryview, or native code that is using the data, counts as a reference."""
        return [held.expect_strangers(0) for held in self._family]

    def _move(self, start: int, checks: list[Check], changes: list[Change]) -> bool:
        in_place = [check for held in self.members for check in held.expect_in_place()]
        shifts = [ndarrays.shift(held.value, start - self.address) for held in self._arrays]
        return commit([*in_place, *self._expect_no_aliases(), *checks], [*changes, *shifts])


class _ArrayBlock(_Family):
    def __init__(
        self,
        members: list[Held],
        family: list[Held],
        owner: Held,
        loan: Callable[[Segment], ndarrays.Loan],
    ) -> None:
        super().__init__(members, family, family)
        self.address, self.size = ndarrays.address(owner.value), owner.value.nbytes
        self._owner = owner
        self._loan = loan

    def move(self, segment: Segment, offset: int, unchanged: Check) -> bool:
        checks = [
            ndarrays.expect_address(self._owner.value, self.address),
            expect(self.size, self._owner, attrgetter("value.nbytes")),
            unchanged,
        ]
        start = segment.start + offset
        return self._move(start, checks, self._loan(segment).take_over(self._owner.value, start))


class _TensorBackedBlock(_Family):
    """Arrays from ``tensor.numpy()``, which may move once nothing else reads the storage."""

    def __init__(
        self, members: list[Held], family: list[Held], tensor: Held, tensors: Tensors
    ) -> None:
        super().__init__(members, family, [held for held in family if held is not tensor])
        self._tensor, self._storages = tensor, tensors.storages
        self._storage = Held(tensor.value.untyped_storage())
        self.address = self._storages.address(self._storage.value)
        self.size = self._storage.value.nbytes()

    def move(self, segment: Segment, offset: int, unchanged: Check) -> bool:
        checks = [
            self._storages.expect_address(self._storage.value, self.address),
            expect(self.size, self._storage, attrgetter("value"), methodcaller("nbytes")),
            unchanged,
        ]
        exchange = self._storages.exchange(self._storage.value, segment, offset)
        return self._move(segment.start + offset, checks, exchange)

    def _expect_no_aliases(self) -> list[Check]:
        return [
            *super()._expect_no_aliases(),
            self._storages.expect_users(self._storage.value, 1),
            self._storages.expect_uses(self._tensor, views=0),
            self._storage.expect_strangers(self._storages.idle_handle_references),
        ]
