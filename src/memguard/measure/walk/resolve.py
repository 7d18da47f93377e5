"""From a route back to the live objects at it. Routes are kept between walks; objects never are."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.roots import Roots, Subject
from memguard.records.paths import UNNAMED, Route
from memguard.runtimes.base import Edge

_MOST_UNNAMED_STEPS = 4
_MOST_SAMPLED = 20_000
_SAMPLED_HOOKS = 16
_SAMPLED_ENTRIES = 128


class Resolver:
    """Follows routes through the program as it is now."""

    def __init__(self, roots: Roots, catalogue: Catalogue) -> None:
        self.roots = roots
        self.catalogue = catalogue

    def trail(self, route: Route, most: int = sys.maxsize) -> list[list[object]]:
        """The objects at each step of a route, reading at most ``most`` entries of a container."""
        levels = [self._with_unnamed(self.roots.named(route[0]))]
        for wanted in route[1:]:
            found = {
                id(child): child
                for obj in levels[-1]
                for step, child in self.edges(obj, most if wanted[0] == "[" else 0)
                if step == wanted
            }
            levels.append(self._with_unnamed(list(found.values())[:most]))
        return levels

    def objects(self, route: Route, most: int = sys.maxsize) -> list[object]:
        return self.trail(route, most)[-1]

    def level(self, route: Route) -> int:
        """A cheap number that rises whenever something is stored at the route."""
        total = 0
        for obj in self.objects(route, most=256):
            layout = self.catalogue.of(obj)
            array, traces = layout.reader.array, layout.reader.traces
            if array:
                graph = array.graph(obj) if array.graph else None
                total += sum(size for *_, size in array.blocks(obj)) + (graph.age() if graph else 0)
            elif traces:
                total += traces(obj)
            elif layout.container:
                total += layout.container.length(obj) + self._stored_by_hooks(obj)
            else:
                total += layout.size(obj)
        return total

    def _stored_by_hooks(self, container: object) -> int:
        """A table of functions grows as one is added, but its memory as they are called."""
        entries = (child for _, child in self.edges(container, _SAMPLED_HOOKS))
        hooks = [each for each in entries if callable(each) and self._is_code(each)]
        near = [child for hook in hooks for _, child in self.edges(hook, 0)]
        near += [child for obj in near[:_MOST_SAMPLED] for _, child in self.edges(obj, 0)]
        kinds = {id(obj): (obj, self.catalogue.of(obj).container) for obj in near}
        return sum(kind.length(obj) for obj, kind in kinds.values() if kind)

    def below(self, tops: Sequence[object], barred: frozenset[int]) -> Iterator[object]:
        """Every object under ``tops``, short of the ids in ``barred``, of code and of classes."""
        seen, pending = set(barred), list(tops)
        while pending:
            obj = pending.pop()
            if id(obj) not in seen and not (callable(obj) and self._is_code(obj)):
                seen.add(id(obj))
                yield obj
                pending.extend(child for _, child in self.edges(obj, sys.maxsize))

    def variables(self) -> Iterator[object]:
        """The values of the program's own variables."""
        return (obj for tier in self.roots.tiers for _, obj in tier)

    def sample_below(self, tops: Iterable[object]) -> Iterator[object]:
        """What is nearest below ``tops``, and a few entries of each container there."""
        pending = deque(tops)
        seen = set(map(id, pending))
        while pending and len(seen) < _MOST_SAMPLED:
            if not (callable(obj := pending.popleft()) and self._is_code(obj)):
                for _, child in self.edges(obj, _SAMPLED_ENTRIES):
                    if id(child) not in seen:
                        seen.add(id(child))
                        pending.append(child)
                        yield child

    def let_go(self) -> None:
        """Of the roots, before other threads run again."""
        vars(self).pop("roots", None)

    def edges(self, obj: object, most: int) -> list[Edge]:
        layout = self.catalogue.of(obj)
        edges = layout.edges(obj, most)
        return [*edges, (UNNAMED, layout.cls)] if layout.user else edges

    def _is_code(self, obj: object) -> bool:
        layout = self.catalogue.of(obj)
        return not (layout.container or layout.reader.model or layout.user)

    def _with_unnamed(self, objects: list[object]) -> list[object]:
        """Add what lies behind unnamed steps, since a walk files that under the same route."""
        found = {id(obj): obj for obj in objects}
        for _ in range(_MOST_UNNAMED_STEPS):
            behind = [child for obj in objects for step, child in self.edges(obj, 0) if not step]
            objects = [obj for obj in behind if id(obj) not in found]
            found.update((id(obj), obj) for obj in objects)
        return list(found.values())


@contextmanager
def resolving(subject: Subject, thread: int, task: str = "probe") -> Iterator[Resolver]:
    """The caller, too, must have let go of the program's objects when the block ends."""
    with Catalogue(library_classes=True).reading(task) as catalogue:
        resolver = Resolver(Roots(subject, thread, catalogue), catalogue)
        try:
            yield resolver
        finally:
            resolver.let_go()
