"""The tree of routes that a walk fills in, and its conversion to frozen holdings."""

from __future__ import annotations

from memguard.records import HOST
from memguard.records.observations import Holding
from memguard.records.paths import ANY_ITEM, UNNAMED, Route
from memguard.records.units import KIB, MIB

_DEEPEST = 24
SMALLEST_HOLDING = 2 * KIB
LINKS_OF_A_CHAIN = 4
_LONGEST_LINK = 3  # in steps


class Tally:
    """All the objects at one route. Sampled objects count with a weight, hence the floats."""

    # Most tallies use few of these, and a walk makes thousands: defaults live on the class.
    type_name = ""
    host = entries = containers = tensors = tensor_size = visible = weight_size = 0.0
    graph_size = models = traces = units = count = 0.0
    co_owned = 0.0  # those of ``count`` that something else refers to as well
    lent = 0.0  # bytes, here and below, that have another owner too
    objects = stale = unwritten = 0
    stale_device = HOST
    sized = True
    sampled = cut = has_given_way = buffer = metric = feeds = waits = False
    shared = False  # most of the sampled objects here, or on the way here, have several owners
    shapes: frozenset[tuple[int, ...]] = frozenset()  # those that it shares with the model
    capacity: float | None = None
    indices: int | None = None
    link: Route = ()  # at the head of a linked list, the steps from one link to the next
    devices: dict[str, float] | None = None  # bytes that are not on the host

    def __init__(self, route: Route, owner: str = "") -> None:
        self.route = route
        self.owner = owner
        self.children: dict[str, Tally] = {}
        self.pending: list[tuple[object, float]] = []

    def child(self, step: str, owner: str) -> Tally:
        """The tally one step on."""
        found = self.children.get(step)
        if found is not None:
            return found
        if step == UNNAMED or len(self.route) >= _DEEPEST:
            return self
        found = self.children[step] = Tally((*self.route, step), owner)
        if self.metric:
            found.metric = True
        if self.feeds:
            found.feeds, found.waits = True, self.waits
        if self.shared:
            found.shared = True
        return found

    def closes_chain(self, step: str) -> Route:
        """The steps of one link, if ``step`` makes the route go round in circles."""
        if step in self.route[-_LONGEST_LINK:]:
            steps = (*self.route[1:], step)
            for length in range(1, _LONGEST_LINK + 1):
                link = steps[-length:]
                if steps[-length * LINKS_OF_A_CHAIN :] == link * LINKS_OF_A_CHAIN:
                    return link
        return ()

    def add(self, device: str, size: float) -> None:
        if device == HOST:
            self.host += size
        else:
            self.devices = self.devices or {}
            self.devices[device] = self.devices.get(device, 0) + size

    def sizes(self) -> dict[str, float]:
        return {HOST: self.host, **(self.devices or {})}

    @property
    def size(self) -> float:
        return self.host + (sum(self.devices.values()) if self.devices else 0)

    def all_below(self) -> list[Tally]:
        found = [self]
        for tally in found:
            found += tally.children.values()
        return found

    def fold(self, notable: list[Tally]) -> None:
        """Add all below to this tally, and list every one that is worth remembering."""
        for child in self.children.values():
            child.fold(notable)
            self._absorb(child)
        if self.cut and self.entries:  # their count stands for what was not read
            self.units, self.sized = self.units + self.entries, False
        if self.devices or self.host >= SMALLEST_HOLDING or self.units or self.stale:
            notable.append(self)

    def interest(self) -> float:
        """Which tallies to keep when there are too many: evidence of waste, then the largest."""
        return self.size + (64 * MIB if self.stale or self.traces or self.graph_size else 0)

    def freeze(self, trained_shapes: set[tuple[int, ...]]) -> Holding:
        sizes = self.sizes()
        # Tensors on an accelerator outweigh their own bookkeeping on the host, however small.
        device = max(sizes, key=lambda name: sizes[name] * (1 if name == HOST else 4))
        item = self.children.get(ANY_ITEM)
        return Holding(
            route=self.route,
            size=round(sum(sizes.values())),
            device=device,
            type_name=self.type_name,
            owner=self.owner,
            entries=round(self.entries),
            tensors=round(self.tensors),
            graph_size=round(self.graph_size),
            models=round(self.models),
            traces=round(self.traces),
            units=round(self.units),
            sized=self.sized,
            sampled=self.sampled,
            cut=self.cut,
            linked=bool(self.link),
            borrowed=2 * self.lent > self.size,
            count=round(self.count),
            unwritten=self.unwritten,
            containers=round(self.containers),
            capacity=None if self.capacity is None else round(self.capacity),
            indices=self.indices,
            buffer=self.buffer,
            metric=self.metric,
            feeds=self.feeds,
            waits=self.waits or (item is not None and item.waits),
            weights=self._looks_like_weights(trained_shapes),
            views=self.visible < self.tensor_size / 2,
            stale=self.stale,
            stale_device=self.stale_device,
        )

    def _absorb(self, child: Tally) -> None:
        self.host += child.host
        self.lent += child.size if 2 * child.co_owned > child.count else child.lent
        self.unwritten += child.unwritten
        if child.cut:
            self.cut = True
        if child.tensors:
            self.tensors += child.tensors
        if child.tensor_size:
            self.tensor_size += child.tensor_size
            self.visible += child.visible
            self.weight_size += child.weight_size
            self.shapes |= child.shapes
        if child.units or child.models:
            self.graph_size += child.graph_size
            self.models += child.models
            self.traces += child.traces
            self.units += child.units
            self.sized = self.sized and child.sized
        if child.devices:
            for device, size in child.devices.items():
                self.add(device, size)

    def _looks_like_weights(self, trained_shapes: set[tuple[int, ...]]) -> bool:
        """One shared shape is chance: a batch of 64 rows can look like a layer of 64 units."""
        if not self.weight_size or self.weight_size < 0.8 * self.tensor_size:
            return False
        shared = len(self.shapes & trained_shapes)
        return shared >= 0.75 * len(trained_shapes) or shared >= 4
