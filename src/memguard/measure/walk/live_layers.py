"""The layers of the live model, during one walk. Few of thousands hold anything worth a route."""

from __future__ import annotations

from collections.abc import Container

from memguard.measure.walk.catalogue import Catalogue, Layout
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.members import Members
from memguard.runtimes.base import Edge


class LiveLayers:
    def __init__(self, catalogue: Catalogue, live: LiveState, seen: Container[int]) -> None:
        self.unplaced = live.buffers | live.annotated  # counted, but still in want of a route
        self._catalogue = catalogue
        self._modules = live.modules
        self._seen = seen
        self._listed: dict[int, list[Edge]] = {}

    def is_bare(self, obj: object, layout: Layout) -> bool:
        """Whether this is a library's layer with its parameters, its settings and nothing else."""
        if layout.user or layout.container or not layout.members or id(obj) not in self._modules:
            return False
        edges = self._listed[id(obj)] = self._list(obj, layout.members)
        return not edges

    def take(self, layer: object, members: Members) -> list[Edge]:
        """What a layer holds besides its settings and what the walk has met."""
        return self._listed.pop(id(layer), None) or self._list(layer, members)

    def _list(self, layer: object, members: Members) -> list[Edge]:
        seen, unplaced, layout_of = self._seen, self.unplaced, self._catalogue.of
        return [
            (step, obj)
            for step, obj in members(layer)
            if (id(obj) in unplaced if id(obj) in seen else not layout_of(obj).leaf)
        ]
