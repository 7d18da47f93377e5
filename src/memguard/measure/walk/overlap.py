"""Whether two containers gain the same objects, which samples of each cannot show."""

from __future__ import annotations

from collections.abc import Sequence

from memguard.measure.walk.containers import newest
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.resolve import Resolver
from memguard.measure.walk.walker import Walk
from memguard.records.paths import Route

_ENTRIES = 16
_ENTRIES_OF_THE_OTHER = 4096  # which may be filled later, or faster
_OBJECTS = 20_000
_CONTAINERS = 4
_OWN = "own"


def own_share(resolver: Resolver, route: Route, other: Route) -> float:
    """The part of what its newest entries hold that those of the other container do not."""
    live = LiveState(resolver.roots.subject, resolver.catalogue)

    def newest_at(route: Route, most: int) -> list[object]:
        containers = resolver.objects(route, _CONTAINERS)
        return [entry for each in containers for entry in newest(each, most)]

    def size_after(claimed: Sequence[object], entries: Sequence[object]) -> int:
        walk = Walk(resolver.catalogue, live)
        for name, objects in (("claimed", claimed), (_OWN, entries)):
            walk.run([(name, each) for each in objects], _OBJECTS, _OBJECTS)
        return sum(each.size for each in walk.fold(_OBJECTS)[0] if each.route == (_OWN,))

    # The first takes what all entries refer to, such as the settings.
    entries = newest_at(route, _ENTRIES)
    alone = size_after(entries[:1], entries[1:])
    claimed = [*entries[:1], *newest_at(other, _ENTRIES_OF_THE_OTHER)]
    return size_after(claimed, entries[1:]) / alone if alone else 1.0
