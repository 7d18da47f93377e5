"""The ledger of the device that ran out, with each holder in the row of the cause it would be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Row
from memguard.analysis.holders import Part, parts_of
from memguard.analysis.thresholds import (
    BLOCKS_PER_STEP,
    RECENT,
    STANDS_OUT,
    SUSPICION,
    TRUST,
    UNEVENNESS,
    explains,
)
from memguard.records import HOST, Breakdown, DeathCause, Limit, Worker, paths
from memguard.records.observations import Card, Gauge, Holding, Reading, Release, Usage
from memguard.records.paths import Route
from memguard.records.scene import Activity, BatchHistory, Failure, Scene, Shortage

IN_NO_PASS = Activity.OTHER, Activity.STEP  # the second is any other method of a model


@dataclass(frozen=True)
class Past:
    """What was seen before."""

    entries: Sequence[Entry] = ()
    steps: int = 0  # like this one, which fitted
    gained: Mapping[str, int] = field(default_factory=dict)  # by device, between steps
    batches: Sequence[BatchHistory] = ()  # with the latest that was drawn, and the one before
    workers: Sequence[Worker] = ()
    baselines: Mapping[str, int] = field(default_factory=dict)  # the least that no walk could size
    reading: Reading | None = None  # the last one before an error


def gauge_of(failure: Failure, reading: Reading) -> Gauge | None:
    """The limit that was reached. None if that cannot be read."""
    shortage = failure.shortage
    on_host = [gauge for gauge in reading.gauges if gauge.device == HOST]
    concerned = [gauge for gauge in on_host if gauge.is_general != (shortage is Shortage.SHARED)]
    if shortage in (Shortage.DEVICE, Shortage.AMBIGUOUS):
        on_devices = [gauge for gauge in reading.gauges if gauge.device != HOST]
        named = [gauge for gauge in on_devices if gauge.device.endswith(f":{failure.card}")]
        # XLA words a failure on the CPU as it does on a card.
        if on_devices or failure.card is not None or shortage is Shortage.AMBIGUOUS:
            concerned = named or on_devices
    elif failure.requested:  # the user's own limit refuses nothing
        concerned = [g for g in concerned if g.limit.source != "memory_limit"] or concerned
    return min(concerned, key=lambda gauge: gauge.limit.headroom, default=None)


def suspects_in(scene: Scene) -> list[Route]:
    """The largest of the user's holders, whose source may say how they came to be."""
    routes = (holding.route for holding, _ in parts_of(scene.census.holdings))
    elsewhere = scene.in_step | scene.in_libraries
    return [route for route in routes if route[0] not in elsewhere][:SUSPICION]


def gathers_models(holding: Holding) -> bool:
    """Or optimizers. A model that is itself a container, such as a ``Sequential``, is just one."""
    is_plain = holding.type_name in ("list", "dict", "deque")
    return is_plain and holding.models > 1 and holding.entries > 1


def size_of(parts: Sequence[Part]) -> int:
    return sum(size for _, size in parts)


@dataclass(frozen=True)
class Rows:
    failure: Failure
    scene: Scene
    reading: Reading
    past: Past

    @cached_property
    def gauge(self) -> Gauge | None:
        return gauge_of(self.failure, self.reading)

    @property
    def device(self) -> str:
        if self.gauge or self.failure.shortage is not Shortage.DEVICE:
            return self.gauge.device if self.gauge else HOST
        return next((each for each in self.scene.census.totals if each != HOST), "a device")

    @property
    def card(self) -> Card:
        return self.reading.cards.get(self.device, Card())

    @property
    def requested(self) -> int:
        return self.failure.requested or 0

    @property
    def wanted(self) -> int:
        """Where the error does not say, it was at least all that was free."""
        return self.requested or self.free

    @property
    def free(self) -> int:
        return self.gauge.limit.headroom if self.gauge else 0

    @property
    def limit(self) -> Limit | None:
        """As it stood at the failure, before the error freed anything."""
        if self.gauge is None:
            return None
        limit = self.gauge.limit
        return replace(limit, used=limit.used + min(self.released, self.free))

    # The model

    @property
    def tensors(self) -> Breakdown:
        return self.scene.census.breakdown.get(self.device, Breakdown())

    @property
    def model(self) -> int:
        parts = self.tensors
        return parts.parameters + parts.buffers + parts.gradients + parts.optimizer_state

    @property
    def model_needs(self) -> int:
        """With the gradients and the optimizer's state that it has yet to get."""
        parts, training = self.tensors, self.scene.training
        gradients = max(0, min(training.trained, parts.parameters) - parts.gradients)
        state = max(0, training.state - parts.optimizer_state) if parts.parameters else 0
        return self.model + gradients + state

    # The step

    @property
    def step(self) -> int:
        return size_of(self._parts[DeathCause.STEP])

    @property
    def saved_for_backward(self) -> int:
        return sum(min(size, holding.graph_size) for holding, size in self._parts[DeathCause.STEP])

    @cached_property
    def is_in_a_step(self) -> bool:
        """And not in a statement before or after the training."""
        graphs = sum(min(size, holding.graph_size) for holding, size in self._all_parts)
        has_graph = graphs > 0 and explains(graphs, graphs + self.wanted)
        return self.scene.activity is not Activity.OTHER or self.past.steps > 0 or has_graph

    @property
    def step_needs(self) -> float:
        """The layers that it did not reach would have added their own."""
        so_far = self.step + max(0, self.hidden - self.growth)
        return (so_far + BLOCKS_PER_STEP * self.requested) / self.scene.progress

    @property
    def room_for_a_step(self) -> int:
        freed = self.step + max(0, self.hidden - self.growth)
        return self.free + freed - (self.model_needs - self.model)

    @cached_property
    def drawn(self) -> BatchHistory:
        """Of the batch in use: a loader may be one ahead, and the input may come from none."""
        inputs, histories = self.scene.inputs, self.past.batches
        shapes = inputs or [tensor.shape for tensor in self.scene.tensors]
        for history in histories:
            if history.latest and any(s[: len(history.latest)] == history.latest for s in shapes):
                return history
        latest = histories[0] if histories else BatchHistory()
        shares_a_length = any(set(shape) & set(latest.latest[:1]) for shape in inputs)
        is_the_input = shares_a_length if inputs else self.is_in_a_step
        return latest if is_the_input else BatchHistory()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.drawn.latest or max(self.scene.inputs, key=math.prod, default=())

    # Variables

    @property
    def kept(self) -> list[Part]:
        """Those that have piled up come first, and otherwise the largest."""
        return sorted(self._parts[DeathCause.KEPT], key=lambda part: not self.has_piled_up(part[0]))

    @property
    def copies(self) -> list[Part]:
        return self._parts[DeathCause.COPY]

    @property
    def gained(self) -> int:
        """Between steps, by the limit's own count."""
        return self.past.gained.get(self.device, 0)

    @cached_property
    def growth(self) -> int:
        """What has piled up and is still there, with a name or without."""
        named = size_of([part for part in self.kept if self.has_piled_up(part[0])])
        between_steps = self.gained - size_of(self.copies) - self.workers
        in_all = min(between_steps, self.hidden + size_of(self.kept))
        return max(named + self.unnamed, in_all)

    @property
    def unnamed(self) -> int:
        """Of that entry. This walk starts from more frames, and may have named some of it."""
        return min(self.unnamed_entry.cause.retained, self.hidden) if self.unnamed_entry else 0

    @cached_property
    def released(self) -> int:
        """The unfinished result of the failed statement, such as a comprehension's list.

        No frame holds that, so it was freed as the error was raised. It counts if it was much.
        """
        before, device = self.past.reading, self.device
        if before is None or device not in before.memory.keys() & self.reading.memory:
            return 0
        now = self.reading.memory[device]
        fall = before.allocated(device) - self.reading.allocated(device)
        size = max(fall, min(self.free - self.wanted, (now.peak or 0) - now.resident))
        if self.is_in_a_step:  # its temporaries were freed too, so only a gain between steps counts
            size = min(fall, self.gained)
        is_much = size > UNEVENNESS * self.requested and explains(size, self.free)
        return size if is_much and explains(size, size_of(self.kept)) else 0

    @cached_property
    def unnamed_entry(self) -> Entry | None:
        """The most growth that no walk from the variables can size."""
        entries = [
            entry
            for entry in self.past.entries
            if entry.cause.device == self.device and entry.cause.row not in (Row.SPIKE, Row.WORKERS)
            if entry.cause.row is not Row.HOLDER or entry.cause.charged
            if entry.is_leak or (entry.is_open and (self.past.steps or not self.step))
        ]
        return max(entries, key=lambda entry: entry.cause.retained, default=None)

    def entry_for(self, holding: Holding) -> Entry | None:
        entries = (entry for entry in self.past.entries if entry.is_open or entry.is_leak)
        return next((e for e in entries if paths.overlap([holding.route], e.cause.routes)), None)

    def has_piled_up(self, holding: Holding) -> bool:
        entry = self.entry_for(holding)
        was_seen = (entry is not None and entry.cause.grows) or gathers_models(holding)
        return was_seen or self.is_being_extended(holding) or self._sums_many_passes(holding)

    def is_being_extended(self, holding: Holding) -> bool:
        """As by ``rows = cat([rows, more])``, which asks for a little more than it has."""
        scene, route = self.scene, holding.route
        is_rebound = route[0] in scene.in_libraries or scene.statement.binds & set(
            paths.names(route)
        )
        is_longer = holding.size < self.requested < STANDS_OUT * holding.size
        return scene.activity in IN_NO_PASS and bool(is_rebound) and is_longer

    def _sums_many_passes(self, holding: Holding) -> bool:
        """The source carries it on, and its graph is far larger than one pass makes."""
        scene, usage = self.scene, self.scene.usages.get(holding.route, Usage())
        is_replaced = any(each.release is Release.REPLACES for each in usage.restraints)
        if scene.activity is not Activity.FORWARD or not usage.location or is_replaced:
            return False
        this_pass = scene.census.size_at((name,) for name in scene.in_step) + self.requested
        return holding.graph_size > UNEVENNESS * this_pass / scene.progress

    @cached_property
    def _all_parts(self) -> list[Part]:
        return list(parts_of(self.scene.census.holdings))

    @cached_property
    def _parts(self) -> dict[DeathCause, list[Part]]:
        parts: dict[DeathCause, list[Part]] = {cause: [] for cause in DeathCause}
        for holding, size in self._all_parts:
            if holding.device == self.device and not holding.buffer:
                parts[self._row_of(holding)].append((holding, size))
        return parts

    def _row_of(self, holding: Holding) -> DeathCause:
        scene, root = self.scene, holding.route[0]
        if root in scene.in_step and holding.graph_size:
            return DeathCause.STEP
        if self.has_piled_up(holding):
            return DeathCause.KEPT
        if holding.weights or holding.stale:
            return DeathCause.COPY if holding.size < TRUST * self.model_needs else DeathCause.KEPT
        if max(holding.entries, holding.tensors) > RECENT and root not in scene.in_step:
            return DeathCause.KEPT
        is_passing = root in scene.in_step | scene.in_libraries | scene.statement.binds
        is_of_the_batch = self.batch and scene.shapes.get(holding.route, ())[:1] == self.batch[:1]
        is_of_the_step = is_passing or is_of_the_batch or holding.graph_size
        return DeathCause.STEP if is_of_the_step else DeathCause.KEPT

    # The rest

    @property
    def workers(self) -> int:
        """An rlimit counts no other process."""
        is_shared = self.device == HOST and self.gauge and self.gauge.limit.source != "rlimit"
        return (self.reading.workers or 0) if is_shared else 0

    @property
    def others(self) -> int:
        """Workers too."""
        gauge = self.gauge
        if gauge is None or gauge.limit.source in ("rlimit", "memory_limit"):
            return self.workers
        if self.card.others:
            return sum(size for _, size in self.card.others)
        return max(self.workers, gauge.limit.used - self.reading.charged(self.device))

    @cached_property
    def in_pieces(self) -> int:
        """Free to the allocator, between blocks that are in use.

        malloc always has some, and not all of it is resident, so there it counts once it is much.
        """
        if self.device != HOST or self.gauge is None:
            return self.card.split
        now, named = self.reading, self.scene.census.totals.get(HOST, 0)
        free = min(now.slack.get(HOST, 0) - now.pinned_cache, now.charged(HOST) - named)
        if not self.is_in_a_step:  # it may be what the error has just freed
            free = min(free, (self.past.reading or now).slack.get(HOST, 0))
        in_use = max(named, now.allocated(HOST) - self.past.baselines.get(HOST, 0))
        return free if explains(free, free + in_use) else 0

    @property
    def is_fragmented(self) -> bool:
        """On the host, a kill or a ``MemoryError`` does not say what was asked for."""
        asked = self.wanted if self.device == HOST else self.requested
        return 0 < asked <= self.in_pieces and not self.released

    @property
    def unexplained(self) -> int:
        if self.device not in self.reading.memory:
            return 0
        named = self.model + sum(map(size_of, self._parts.values())) + self.in_pieces
        return max(0, self.reading.charged(self.device) - named)

    @property
    def hidden(self) -> int:
        """What the unexplained row has gained."""
        return max(0, self.unexplained - self.past.baselines.get(self.device, self.unexplained))

    def in_words(self) -> list[tuple[str, int]]:
        """Largest first."""
        sizes = Counter({"in the model": self.model - self.tensors.optimizer_state})
        sizes["in the optimizer"] = self.tensors.optimizer_state
        sizes["saved for backward"] = self.saved_for_backward
        sizes["in this step's other tensors"] = self.step - self.saved_for_backward
        held = sorted((*self.kept, *self.copies), key=lambda part: -part[1])
        for number, (holding, size) in enumerate(held):
            name = paths.plain(holding.route) if number < TRUST else "other variables"
            sizes[f"in {name}"] += size
        sizes["in the unfinished result"] = self.released
        sizes["free, in pieces between tensors"] = self.in_pieces
        sizes["in child processes"] = self.workers
        sizes["in other processes"] = self.others - self.workers
        sizes["in libraries or unexplained"] = self.unexplained
        if self.unnamed_entry and self.unnamed_entry.cause.holdings:  # sized by the counters
            sizes[self.unnamed_entry.cause.place] += self.unnamed
            sizes["in libraries or unexplained"] -= self.unnamed
        return sizes.most_common()
