"""The tree of routes that a walk fills in, and its conversion to frozen holdings."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.observations import Holding
from memguard.paths import UNNAMED, Route
from memguard.records import HOST
from memguard.units import KIB

_DEEPEST = 24
_SMALLEST_HOLDING = 2 * KIB
_SUMMED = (
    "tensors",
    "tensor_size",
    "visible",
    "weight_size",
    "graph_size",
    "models",
    "traces",
    "units",
)


class Tally:
    """All the objects at one route. Sampled objects count with a weight, hence the floats."""

    # Most tallies use few of these, and a walk makes thousands: defaults live on the class.
    type_name = ""
    host = entries = tensors = tensor_size = visible = weight_size = 0.0
    graph_size = models = traces = units = 0.0
    stale = 0
    stale_device = HOST
    sized = True
    sampled = bounded = buffer = metric = False
    shapes: frozenset[tuple[int, ...]] = frozenset()  # those that it shares with the model
    devices: dict[str, float] | None = None  # bytes that are not on the host

    def __init__(self, route: Route, owner: str = "") -> None:
        self.route = route
        self.owner = owner
        self.children: dict[str, Tally] = {}
        self.pending: list[tuple[object, float]] = []

    def child(self, step: str, owner: str) -> Tally:
        """The tally one step on. A linked list stays in one, however long it is."""
        found = self.children.get(step)
        if found is not None:
            return found
        repeats = step == self.route[-1] and step[0] == "." and owner == self.owner
        if step == UNNAMED or repeats or len(self.route) >= _DEEPEST:
            return self
        found = self.children[step] = Tally((*self.route, step), owner)
        found.metric = self.metric
        return found

    def add(self, device: str, size: float) -> None:
        if device == HOST:
            self.host += size
        else:
            self.devices = self.devices or {}
            self.devices[device] = self.devices.get(device, 0) + size

    def sizes(self) -> dict[str, float]:
        return {HOST: self.host, **(self.devices or {})}

    def fold(self, trained_shapes: set[tuple[int, ...]]) -> Iterator[Holding]:
        """Add all below to this tally, and yield every holding that is worth remembering."""
        for child in self.children.values():
            yield from child.fold(trained_shapes)
            self._absorb(child)
        if self.devices or self.host >= _SMALLEST_HOLDING or self.units or self.stale:
            yield self._freeze(trained_shapes)

    def _absorb(self, child: Tally) -> None:
        self.host += child.host
        if child.tensors or child.units or child.models:
            for name in _SUMMED:
                setattr(self, name, getattr(self, name) + getattr(child, name))
            for device, size in (child.devices or {}).items():
                self.add(device, size)
            self.shapes |= child.shapes
            self.sized = self.sized and child.sized

    def _freeze(self, trained_shapes: set[tuple[int, ...]]) -> Holding:
        sizes = self.sizes()
        # Tensors on an accelerator outweigh their own bookkeeping on the host, however small.
        device = max(sizes, key=lambda name: sizes[name] * (1 if name == HOST else 4))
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
            bounded=self.bounded,
            buffer=self.buffer,
            metric=self.metric,
            weights=self._looks_like_weights(trained_shapes),
            views=self.visible < self.tensor_size / 2,
            stale=self.stale,
            stale_device=self.stale_device,
        )

    def _looks_like_weights(self, trained_shapes: set[tuple[int, ...]]) -> bool:
        """One shared shape is chance: a batch of 64 rows can look like a layer of 64 units."""
        if not self.weight_size or self.weight_size < 0.8 * self.tensor_size:
            return False
        shared = len(self.shapes & trained_shapes)
        return shared >= 0.75 * len(trained_shapes) or shared >= 4
