"""Spilling torch tensors: the storage is exchanged in place, so each tensor stays itself."""

from __future__ import annotations

import sys
from itertools import chain, starmap
from operator import attrgetter, methodcaller
from typing import Any

from memguard.fixes.spill.blocks import SMALLEST, Allocation, Obstacle
from memguard.fixes.spill.references import Held
from memguard.fixes.spill.segments import Segment
from memguard.fixes.spill.storages import Storages
from memguard.interpreter.atomic import Check, commit, expect, holds
from memguard.runtimes.mapped import is_mapped

_WAITING_PLACES = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("selectors", "select"),
    ("concurrent.futures.thread", "_worker"),
}


class Tensors:
    noun = "tensor"

    def __init__(self, torch: Any) -> None:
        self.value_type: type = torch.Tensor
        self.storages = Storages(torch)
        self._torch = torch

    def screen(self, value: Any) -> Obstacle | None:
        if type(value) is not self._torch.Tensor and type(value) is not self._torch.nn.Parameter:
            return Obstacle.EXOTIC
        if not value.is_cpu:
            return Obstacle.DEVICE
        if not self.storages.supported:
            return Obstacle.OLD_TORCH
        try:
            storage = self._torch.Tensor.untyped_storage(value)
        except (RuntimeError, ValueError):  # sparse, mkldnn and functorch tensors have none
            return Obstacle.EXOTIC
        if is_mapped(self.storages.address(storage)):
            return Obstacle.SPILLED
        if storage.nbytes() < SMALLEST:
            return Obstacle.SMALL
        if value.is_nested or value.is_quantized:
            return Obstacle.EXOTIC
        return None if self.storages.owns_memory(storage) else Obstacle.BORROWED

    def blocks(self, values: list[Held]) -> list[Allocation]:
        by_id = {id(held.value): held for held in values}
        blocks: dict[int, _StorageBlock] = {}
        for held in values:
            storage = self._torch.Tensor.untyped_storage(held.value)
            key = self.storages.identity(storage)
            if key not in blocks:
                blocks[key] = _StorageBlock(self.storages, storage)
            blocks[key].add(held, by_id)
        return list(blocks.values())


class _StorageBlock:
    __slots__ = ("_storage", "_storages", "_views", "address", "members", "size")

    def __init__(self, storages: Storages, storage: Any) -> None:
        self.address = storages.address(storage)
        self.size: int = storage.nbytes()
        self.members: list[Held] = []
        self._storages = storages
        self._storage = storage
        # Every tensor on the storage, hidden bases too, with its number of views.
        self._views: dict[Held, int] = {}

    def add(self, member: Held, by_id: dict[int, Held]) -> None:
        self.members.append(member)
        self._views.setdefault(member, 0)
        base = self._storages.base(member.value)
        if base is not None:
            held = by_id.setdefault(id(base), Held(base))
            self._views[held] = self._views.get(held, 0) + 1

    def obstacle(self) -> Obstacle | None:
        from memguard.runtimes.spent import is_spent

        if any(
            held.value.requires_grad and not is_spent(held.value.grad_fn) for held in self._views
        ):
            return Obstacle.GRAD
        if not holds(self._expect_no_aliases()):
            return Obstacle.SHARED
        return self._hazard(self._strangers())

    def move(self, segment: Segment, offset: int, unchanged: Check) -> bool:
        strangers = self._strangers()
        if self._hazard(strangers):
            return False
        checks = [
            *(held.expect_strangers(number) for held, number in strangers.items()),
            *self._expect_no_aliases(),
            self._storages.expect_address(self._storage, self.address),
            expect(self.size, self._storage, methodcaller("nbytes")),
            unchanged,
        ]
        return commit(checks, self._storages.exchange(self._storage, segment, offset))

    def _expect_no_aliases(self) -> list[Check]:
        return [
            self._storages.expect_users(self._storage, len(self._views)),
            *(self._storages.expect_uses(held, views) for held, views in self._views.items()),
        ]

    def _strangers(self) -> dict[Held, int]:
        return {held: held.strangers() for held in self._views}

    def _hazard(self, strangers: dict[Held, int]) -> Obstacle | None:
        """Most Python references are harmless, but two kinds also hold the data pointer."""
        # torch itself keeps one reference to a tensor that has views.
        if all(number <= bool(self._views[held]) for held, number in strangers.items()):
            return None
        if not self._storage.resizable():  # it may be the base of an array from numpy()
            return Obstacle.SHARED
        return None if _other_threads_wait() else Obstacle.BUSY  # a method may be running on it


def _other_threads_wait() -> bool:
    # In one native call: holding a frame would keep its variables after it has returned.
    threads = map(dict.values, starmap(sys._current_frames, [()]))
    places = list(map(attrgetter("f_globals", "f_code.co_name"), chain.from_iterable(threads)))
    return all(
        (namespace.get("__name__"), function) in _WAITING_PLACES
        for namespace, function in places
        if not str(namespace.get("__name__")).startswith("memguard.")
    )
