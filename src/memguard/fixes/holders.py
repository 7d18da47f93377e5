"""Handing a holder's live objects to a fix, with everything that it must leave alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from memguard.fixes import drop
from memguard.fixes.base import Attempt, Protected
from memguard.fixes.detach import detach
from memguard.fixes.spill import Spiller
from memguard.fixes.trim import trim_heap
from memguard.introspect import is_a
from memguard.measure.live import LiveState
from memguard.measure.resolve import Resolver
from memguard.measure.state_dicts import replaced_blocks
from memguard.paths import Route


class HolderFixes:
    def __init__(
        self,
        resolving: Callable[[], AbstractContextManager[Resolver]],
        spill_dir: Path | None,
        ignored: Callable[[], Sequence[Route]],
    ) -> None:
        self._resolving = resolving
        self._spiller = Spiller(spill_dir)
        self._ignored = ignored

    def spill(self, routes: Sequence[Route], batch: object) -> Attempt:
        with self._resolving() as resolver:
            protected = self._protected(resolver, batch)
            attempt = self._spiller.spill(_objects(resolver, routes), protected)
        trim_heap()  # or the freed pages stay resident
        return attempt

    def detach(self, routes: Sequence[Route], *, only_dead: bool) -> Attempt:
        with self._resolving() as resolver:
            barred = self._protected(resolver, None, buffers=False).objects
            return detach(resolver.below(_objects(resolver, routes), barred), only_dead=only_dead)

    def drop_old_entries(self, routes: Sequence[Route], keep: float, batch: object) -> Attempt:
        dropped: list[object] = []  # dies after the reading context, where finalizers are at home
        with self._resolving() as resolver:
            protected = self._protected(resolver, batch)
            return drop.drop_old_entries(_objects(resolver, routes), keep, protected, dropped)

    def drop_state_dicts(self, routes: Sequence[Route]) -> Attempt:
        dropped: list[object] = []
        with self._resolving() as resolver:
            live = LiveState(resolver.roots.subject, resolver.catalogue)
            barred = frozenset([*live.modules, *map(id, _objects(resolver, self._ignored()))])
            stale = [
                obj
                for obj in resolver.below(_objects(resolver, routes), barred)
                if is_a(obj, dict) and replaced_blocks(obj, live, resolver.catalogue)
            ]
            return drop.drop_state_dicts(stale, dropped)

    def _protected(self, resolver: Resolver, batch: object, *, buffers: bool = True) -> Protected:
        live = LiveState(resolver.roots.subject, resolver.catalogue)
        # A metric is a module of the model, but what it gathers is no part of the model.
        modules = [
            key for key, obj in live.modules.items() if not resolver.catalogue.of(obj).reader.metric
        ]
        objects = {*modules, *live.tensors, *(id(obj) for _, obj in resolver.roots.reserved)}
        addresses = set(live.addresses)
        objects.update(map(id, _objects(resolver, self._ignored())))
        for obj in resolver.below([] if batch is None else [batch], frozenset(objects)):
            if array := resolver.catalogue.of(obj).reader.array:
                objects.add(id(obj))
                addresses.update(address for address, _, _ in array.blocks(obj))
        return Protected(
            frozenset(objects if buffers else objects - live.buffers), frozenset(addresses)
        )


def _objects(resolver: Resolver, routes: Sequence[Route]) -> list[object]:
    return list({id(obj): obj for route in routes for obj in resolver.objects(route)}.values())
