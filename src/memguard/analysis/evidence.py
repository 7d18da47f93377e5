"""The evidence for one cause, before it is given a kind and a status."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

from memguard.analysis.timeline import Growth
from memguard.records import HOST, Limit, Phase, paths
from memguard.records.observations import (
    BatchPair,
    Card,
    Garbage,
    Holding,
    Moment,
    Orphans,
    Pointer,
    Release,
    Usage,
)
from memguard.records.paths import Route


class Row(Enum):
    """Where in the ledger the memory is. The value completes "400 MiB"."""

    HOLDER = "in other variables"
    GARBAGE = "in uncollected garbage"
    ORPHANS = "in tensors that only native code holds"
    WORKERS = "in child processes"
    SPIKE = "in one batch"
    UNEXPLAINED = "unexplained"
    SLACK = "free but not given back"  # by the allocator's own account
    OUTSIDE = "on a device, outside its allocator"


@dataclass(frozen=True)
class Bound:
    """What is claimed to end a growth."""

    words: str
    size: float | None = None  # at the end. None: it may, and no number or moment can be read
    within_pass: bool = False  # it is let go as the pass ends


@dataclass(frozen=True)
class Cause:
    row: Row
    retained: int
    phase: Phase = Phase.TRAIN
    device: str = HOST
    trend: Growth = field(default_factory=Growth)  # no rises: waste that does not grow
    sightings_needed: int = 2  # for such waste
    holdings: tuple[Holding, ...] = ()
    levels: tuple[tuple[Moment, float], ...] = ()  # of its row
    entry_rate: float = 0.0  # entries gained, in the unit of the trend's rate
    gains_parts: bool = True  # False: only the same few tensors get larger
    usage: Usage = field(default_factory=Usage)
    bound: Bound | None = None
    charged: bool = False  # sized by the counters, for want of a walk that can
    is_second: bool = False  # another cause is a route to the same objects
    searched: int = 0  # objects that a heap walk looked through
    gaps: tuple[str, ...] = ()  # where it had to sample or stop
    layer: str | None = None  # what layer inspection named
    layer_note: str = ""
    pointer: Pointer | None = None  # for growth in workers or in native code
    garbage: Garbage | None = None
    orphans: Orphans | None = None
    batches: BatchPair | None = None
    card: Card | None = None  # for a device's slack
    is_pinned: bool = False  # the host's slack is a cache of pinned blocks

    @property
    def grows(self) -> bool:
        return self.trend.rises > 0

    @property
    def spans_fits(self) -> bool:
        if self.grows:
            return self.trend.start.fit < self.trend.end.fit
        return self.phase is Phase.BETWEEN_FITS

    @property
    def keeps_earlier_models(self) -> bool:
        return self.spans_fits and self.total("models") > 0

    @property
    def is_unsearched(self) -> bool:
        return self.row is Row.UNEXPLAINED and not self.searched

    @property
    def is_native(self) -> bool:
        return self.row in (Row.UNEXPLAINED, Row.ORPHANS)

    @property
    def is_replaced(self) -> bool:
        """The same few tensors, each time made anew and owing nothing to the last."""
        if not self.holdings or self.gains_parts:
            return False
        is_rebound = any(each.release is Release.REPLACES for each in self.usage.restraints)
        return is_rebound or (self.largest.feeds and not self.usage.location)

    @property
    def routes(self) -> tuple[Route, ...]:
        return tuple(holding.route for holding in self.holdings)

    @property
    def largest(self) -> Holding:
        return max(self.holdings, key=lambda holding: holding.size)

    @property
    def holder(self) -> str | None:
        if not self.holdings:
            return self.layer or (self.pointer.holder if self.pointer else None)
        return paths.spell(self._shown_routes)

    @property
    def place(self) -> str:
        return f"in {paths.readable(self.holder)}" if self.holder else self.row.value

    @property
    def _shown_routes(self) -> list[Route]:
        return list(dict.fromkeys(map(_shown, self.holdings)))

    def is_covered_by(self, patterns: tuple[str, ...]) -> bool:
        if self.holdings:
            return paths.covers_routes(patterns, self._shown_routes)
        return self.holder is not None and paths.covers(patterns, self.holder)

    @property
    def to_come(self) -> float:
        """What it will still add before its bound."""
        size = self.bound.size if self.bound else None
        return math.inf if size is None else max(0.0, size - self.retained)

    @property
    def leap(self) -> float:
        """The most that it may add at once: an entry or a step's, where training stores those."""
        if self.phase is Phase.TRAIN and self.entry_rate > 0:
            return max(self.trend.per_step, self.trend.rate / self.entry_rate)
        return self.trend.per_rise

    @property
    def has_graph(self) -> bool:
        """Whether autograd graphs are most of what it holds."""
        graphs = self.total("graph_size")
        return graphs > 0 and (self.charged or 2 * graphs >= self.total("size"))

    def total(self, measure: str) -> int:
        return sum(getattr(holding, measure) for holding in self.holdings)

    def growth_between(self, then: Moment, now: Moment) -> float:
        """What it would add. Waste is taken to come back whole each time."""
        position = self.trend.window.position
        return (self.trend.rate or self.retained) * (position(now) - position(then))

    def counts_towards(self, limit: Limit | None) -> bool:
        """An rlimit counts no other process."""
        return not (self.row is Row.WORKERS and limit and limit.source == "rlimit")

    def is_same_as(self, other: Cause) -> bool:
        if self.row is not other.row:
            return False
        if self.row is Row.HOLDER:
            return paths.overlap(self.routes, other.routes)
        return self.device == other.device and (
            self.row is not Row.SPIKE or self.phase is other.phase
        )


def _shown(holding: Holding) -> Route:
    """The part of a route that the user thinks of as the variable."""
    route = holding.route
    if holding.stale:
        return paths.variable(route)
    if holding.traces and route[0] == "model":  # Keras wraps its step functions in closures
        wrapped = (n for n, step in enumerate(route) if step.startswith(paths.CLOSURE))
        return route[: next(wrapped, len(route))]
    return route
