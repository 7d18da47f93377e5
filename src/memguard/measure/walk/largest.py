"""The largest tensors that a walk meets, for a walk that is asked to remember them."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import NamedTuple

from memguard.records import Tensor
from memguard.records.paths import Route, plain
from memguard.runtimes.base import Array

_MOST = 32


class _Kind(NamedTuple):
    route: Route
    is_saved: bool
    shape: tuple[int, ...]
    dtype: str
    device: str
    size: int


class Largest:
    """Tensors that are alike and have one holder are counted together."""

    def __init__(self) -> None:
        self._counts: Counter[_Kind] = Counter()

    def note(
        self, route: Route, tensor: object, array: Array, times: float, *, is_saved: bool
    ) -> None:
        _, device, size = max(array.blocks(tensor), key=lambda block: block[2])
        kind = _Kind(route, is_saved, array.shape(tensor), array.dtype(tensor), device, size)
        self._counts[kind] += round(times)

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(
            Tensor(plain(k.route), k.shape, k.dtype, k.size, k.device, count, k.is_saved)
            for k, count in self._top()
        )

    def shapes(self) -> dict[Route, tuple[int, ...]]:
        return {kind.route: kind.shape for kind, _ in reversed(self._top()) if not kind.is_saved}

    def _top(self) -> list[tuple[_Kind, int]]:
        return heapq.nlargest(_MOST, self._counts.items(), key=lambda each: each[0].size * each[1])
