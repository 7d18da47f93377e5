"""How many objects a sampled one stands for, when entries share what they hold.

A sampled reference stands for ``weight`` references. If each object takes up four of those, as
when four rows are views of one batch, it stands for a quarter as many objects. So an object earns
its weight in parts, one each time that the sample leads to it.
"""

from __future__ import annotations

from typing import Any

Batch = list[tuple[Any, float]]  # objects and their weights


class _Share:
    """The weight that one shared object has earned so far."""

    __slots__ = ("_earned", "_most", "_owners")

    def __init__(self, weight: float, owners: int) -> None:
        self._most, self._owners, self._earned = weight, owners, weight / owners

    @property
    def weight(self) -> float:
        return max(1.0, min(self._most, self._earned))

    def earn(self, weight: float) -> float:
        """Count one more sampled reference to it. Returns the weight that this adds."""
        before = self.weight
        self._earned += weight / self._owners
        return self.weight - before


class Shares:
    """The weights of one walk's shared objects, by id, and of its shared blocks, by address."""

    def __init__(self) -> None:
        self._objects: dict[int, _Share] = {}
        self._blocks: dict[int, _Share] = {}

    def meet(self, obj: object, weight: float, owners: int) -> float:
        """Returns its weight so far."""
        self._objects[id(obj)] = share = _Share(weight, owners)
        return share.weight

    def meet_again(self, obj: object, weight: float) -> None:
        if share := self._objects.get(id(obj)):
            share.earn(weight)

    def settle(self, batch: Batch) -> tuple[Batch, int]:
        """The final weights of objects about to be read, and how many of them are shared."""
        if not self._objects:
            return batch, 0
        shares = [self._objects.pop(id(obj), None) for obj, _ in batch]
        settled = [
            (obj, share.weight if share else weight)
            for (obj, weight), share in zip(batch, shares, strict=True)
        ]
        return settled, len(batch) - shares.count(None)

    def meet_block(self, address: int, weight: float, owners: int) -> float:
        """Returns its weight so far."""
        self._blocks[address] = share = _Share(weight, owners)
        return share.weight

    def meet_block_again(self, address: int, weight: float) -> float:
        """Returns the weight that this adds."""
        share = self._blocks.get(address)
        return share.earn(weight) if share else 0.0
