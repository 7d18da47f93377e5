"""Handing a holder's live objects to a fix, with everything that it must leave alone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from memguard.fixes import drop
from memguard.fixes.base import Attempt, Protected
from memguard.fixes.detach import Reach, can_detach, detach
from memguard.fixes.spill import Spiller
from memguard.fixes.trim import trim_heap
from memguard.interpreter.introspect import instance_dict, is_a
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.resolve import Resolver
from memguard.measure.walk.roots import Subject
from memguard.measure.walk.state_dicts import replaced_blocks
from memguard.records.paths import Route

_SAMPLE = 256
_LOWEST_ADDRESS = 1 << 22
_IS_TRAINING_STATE = "it holds state that training still uses"


class HolderFixes:
    """Each ``can_...`` tries its fix on a sample, and changes nothing."""

    def __init__(
        self, resolving: Callable[[str], AbstractContextManager[Resolver]], spill_dir: Path | None
    ) -> None:
        self._resolving = resolving
        self._spill_dir = spill_dir
        self._spillers: dict[Route, Spiller] = {}
        self._ignored: Sequence[Route] = ()
        self._batch: object = None

    @contextmanager
    def sparing(self, ignored: Sequence[Route], batch: object) -> Iterator[None]:
        self._ignored, self._batch = ignored, batch
        try:
            yield
        finally:
            self._ignored, self._batch = (), None

    def spill(self, routes: Sequence[Route], *, unseen: bool) -> Attempt:
        """``unseen`` leaves a holder alone if the program keeps the addresses of its values."""
        spiller = self._spillers.setdefault(routes[0], Spiller(self._spill_dir))
        with self._resolving("spill") as resolver:
            attempt = spiller.spill(*self._to_spill(resolver, routes, unseen))
        trim_heap()  # or the freed pages stay resident
        return attempt

    def can_spill(self, routes: Sequence[Route]) -> bool:
        spiller = Spiller(self._spill_dir)
        with self._resolving("try spill") as resolver:
            return spiller.can_spill(*self._to_spill(resolver, routes, True, _SAMPLE))

    def detach(self, routes: Sequence[Route], reach: Reach) -> Attempt:
        with self._resolving("detach") as resolver:
            barred = self._protected(resolver, buffers=False).objects
            kept = resolver.below(_outside_optimizers(resolver, routes), barred)
            return detach(kept, reach, *_bystanders(resolver, reach))

    def can_detach(self, routes: Sequence[Route], reach: Reach) -> bool:
        with self._resolving("try detach") as resolver:
            holders = _outside_optimizers(resolver, routes, _SAMPLE)
            kept = chain(holders, islice(resolver.sample_below(holders), _SAMPLE))
            return can_detach(kept, reach, *_bystanders(resolver, reach))

    def drop_old_entries(self, routes: Sequence[Route], keep: float) -> Attempt:
        dropped: list[object] = []  # dies after the reading context, where finalizers are at home
        with self._resolving("drop") as resolver:
            trained = _trained(resolver, routes)
            if tables := _optimizer_states(resolver, routes):
                return drop.drop_untrained_state(tables, trained, dropped)
            holders = _outside_optimizers(resolver, routes)
            if not holders or _holds_any(resolver, holders, trained):
                return Attempt(False, _IS_TRAINING_STATE)
            return drop.drop_old_entries(holders, keep, self._protected(resolver), dropped)

    def can_drop(self, routes: Sequence[Route]) -> bool:
        with self._resolving("try drop") as resolver:
            trained = _trained(resolver, routes)
            if tables := _optimizer_states(resolver, routes):
                return any(drop.untrained_parameters(table, trained) for table in tables)
            holders = _outside_optimizers(resolver, routes, _SAMPLE)
            is_droppable = any(map(drop.has_old_entries, holders))
            return is_droppable and not _holds_any(resolver, holders, trained)

    def drop_state_dicts(self, routes: Sequence[Route]) -> Attempt:
        dropped: list[object] = []
        with self._resolving("drop") as resolver:
            live = _live(resolver)
            barred = frozenset([*live.modules, *map(id, _objects(resolver, self._ignored))])
            stale = [
                obj
                for obj in resolver.below(_outside_optimizers(resolver, routes), barred)
                if is_a(obj, dict) and replaced_blocks(obj, live, resolver.catalogue)
            ]
            return drop.drop_state_dicts(stale, dropped)

    def _to_spill(
        self, resolver: Resolver, routes: Sequence[Route], unseen: bool, most: int = sys.maxsize
    ) -> tuple[list[object], Protected]:
        found = (
            _outside_optimizers(resolver, routes, most),
            self._protected(resolver, numbers=unseen),
        )
        resolver.let_go()
        return found

    def _protected(
        self, resolver: Resolver, *, buffers: bool = True, numbers: bool = False
    ) -> Protected:
        live = _live(resolver)
        # A metric is a module of the model, but what it gathers is no part of the model.
        modules = [
            key for key, obj in live.modules.items() if not resolver.catalogue.of(obj).reader.metric
        ]
        objects = {*modules, *live.tensors, *(id(obj) for _, obj in resolver.roots.reserved)}
        addresses = set(live.addresses)
        objects.update(map(id, _objects(resolver, self._ignored)))
        for obj in resolver.below([] if self._batch is None else [self._batch], frozenset(objects)):
            if array := resolver.catalogue.of(obj).reader.array:
                objects.add(id(obj))
                addresses.update(address for address, _, _ in array.blocks(obj))
        return Protected(
            frozenset(objects if buffers else objects - live.buffers),
            frozenset(addresses),
            tuple(sorted(_possible_addresses(resolver))) if numbers else (),
        )


def _live(resolver: Resolver) -> LiveState:
    return LiveState(resolver.roots.subject, resolver.catalogue)


def _objects(resolver: Resolver, routes: Sequence[Route], most: int = sys.maxsize) -> list[object]:
    return list({id(obj): obj for r in routes for obj in resolver.objects(r, most)}.values())


def _bystanders(resolver: Resolver, reach: Reach) -> tuple[Iterator[object], Iterator[object]]:
    """What else the program stores, and its variables. Each lets go of its objects as it ends."""
    stored = resolver.sample_below(resolver.variables() if reach is Reach.UNSEEN else ())
    passing = resolver.variables()
    resolver.let_go()
    return stored, passing


def _optimizers_on(resolver: Resolver, route: Route) -> list[object]:
    """Any, and not only those that memguard was told of."""
    trail = chain.from_iterable(resolver.trail(route, most=8))
    return [obj for obj in trail if resolver.catalogue.of(obj).reader.trains]


def _outside_optimizers(
    resolver: Resolver, routes: Sequence[Route], most: int = sys.maxsize
) -> list[object]:
    return _objects(resolver, [r for r in routes if not _optimizers_on(resolver, r)], most)


def _optimizer_states(resolver: Resolver, routes: Sequence[Route]) -> list[Any]:
    """The tables among these routes in which torch optimizers keep state by parameter."""
    ending = [route for route in routes if route[-1] == ".state"]
    optimizers = [each for route in ending for each in _optimizers_on(resolver, route)]
    states = (instance_dict(optimizer).get("state") for optimizer in optimizers)
    return [state for state in states if is_a(state, dict)]


def _trained(resolver: Resolver, routes: Sequence[Route]) -> set[int]:
    """The ids of the model's parts, and of all that an optimizer in sight updates."""
    live = _live(resolver)
    trained = {*live.tensors, *live.modules}
    on_routes = (each for route in routes for each in _optimizers_on(resolver, route))
    for obj in chain(resolver.variables(), on_routes):
        if trains := resolver.catalogue.of(obj).reader.trains:
            trained.update(map(id, trains(obj)))
    return trained


def _holds_any(resolver: Resolver, holders: list[object], trained: set[int]) -> bool:
    """The model itself does not count: any record may mention it, and it lives on without."""
    model = resolver.roots.subject.model
    held = LiveState(Subject(holders), resolver.catalogue, barred=[model])
    return not trained.isdisjoint({*held.tensors, *held.modules} - {id(model)})


def _possible_addresses(resolver: Resolver) -> Iterator[int]:
    for obj in chain(resolver.variables(), resolver.sample_below(resolver.variables())):
        if type(obj) is int and obj >= _LOWEST_ADDRESS:
            yield obj
