"""What measuring hands to the analysis: frozen plain data that stays inside memguard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from memguard.paths import Route
from memguard.records import HOST, Breakdown, Memory, Phase, Unit
from memguard.units import KIB


@dataclass(frozen=True, slots=True)
class Reading:
    """The counters at one moment."""

    time: float
    memory: Mapping[str, Memory]
    exact: bool = True  # False: the host's bytes in use are inferred from resident memory
    workers: int | None = None
    estimated: int = 0  # the part of those bytes that is a count of Python's small objects
    # Resident shared memory, where workers' batches lie. No other counter has it, but it also
    # rises as this process reads what another one owns.
    shared: int = 0

    @property
    def in_use(self) -> int:
        return sum(memory.in_use for memory in self.memory.values())


@dataclass(frozen=True, slots=True)
class Holding:
    """What one route keeps alive that nothing walked before it does, with all below it."""

    route: Route
    size: int
    device: str = HOST  # where most of ``size`` is
    type_name: str = ""
    owner: str = ""  # class of the nearest object above it on the route
    entries: int = 0  # summed over the containers at the route itself
    tensors: int = 0
    graph_size: int = 0  # the part of ``size`` that is autograd nodes and what they saved
    models: int = 0  # modules, optimizers and traced graphs other than the live ones
    traces: int = 0
    units: int = 0  # rises with memory that ``size`` may miss: graphs, traces, native objects
    sized: bool = True  # False: it holds something that a walk cannot size
    sampled: bool = False  # the containers at the route were too large to read whole
    bounded: bool = False  # by construction, like a deque with maxlen
    buffer: bool = False  # a registered buffer of the live model
    metric: bool = False  # a state of a torchmetrics metric
    feeds: bool = False  # it lies in a dataset, a generator or a queue, on the way to the model
    weights: bool = False  # shaped like a copy of the model's weights
    views: bool = False  # mostly storage that small views pin
    stale: int = 0  # bytes of replaced tensors in a state dict that otherwise aliases the model
    stale_device: str = HOST


@dataclass(frozen=True, slots=True)
class Garbage:
    """Objects that only the cyclic collector will free."""

    size: int = 0
    device: str = HOST
    objects: int = 0
    models: int = 0
    types: tuple[str, ...] = ()  # the likeliest members of the cycles

    @property
    def likely_size(self) -> int:
        """With the native half of each operation in a traced graph, which no walk can size."""
        return self.size + 3 * KIB * self.models


@dataclass(frozen=True, slots=True)
class Orphans:
    """Tensors that only native code refers to."""

    size: int = 0
    tensors: int = 0
    gradient_graphs: int = 0  # those whose ``.grad`` has a graph of its own


@dataclass(frozen=True, slots=True)
class Census:
    """The result of one walk."""

    holdings: Mapping[Route, Holding] = field(default_factory=dict)
    totals: Mapping[str, int] = field(default_factory=dict)  # by device, the live model included
    breakdown: Mapping[str, Breakdown] = field(default_factory=dict)  # tensors only
    objects: int = 0
    garbage: Garbage | None = None  # None: not looked for
    orphans: Orphans | None = None
    stranded: int = 0  # models of earlier fits that are alive although the walk did not meet them
    state_dicts: int = 0  # dicts that alias the live model's tensors
    skipped: tuple[str, ...] = ()  # what it was not safe to read, in words for the report
    gaps: tuple[str, ...] = ()  # where a heap walk had to sample or stop; completes "it read"
    has_libraries: bool = False  # it got through every loaded module


@dataclass(frozen=True, slots=True)
class Observation:
    """The end of one window: an epoch, a fit, or a slice of a long phase."""

    index: int  # windows since its series began
    position: int  # the same in epochs, fits or steps
    reading: Reading
    census: Census | None = None  # an owner walk
    heap: Census | None = None  # a heap walk
    by_phase: Mapping[Phase, int] = field(default_factory=dict)  # running net change of in_use
    epoch: int = 0


@dataclass(frozen=True, slots=True)
class Pass:
    """The pass over the data that a series of slices lies in."""

    endless: bool = False  # no batch will come round again, so no cache can pay off
    steps_left: int | None = None
    training: bool = True
    only: bool = False  # the fit has no other, so waiting for the epoch's end would be too late


@dataclass(frozen=True, slots=True)
class Series:
    """The recent windows of one length, oldest first."""

    unit: Unit
    observations: tuple[Observation, ...]
    within: Pass | None = None  # for slices

    @property
    def last(self) -> Observation:
        return self.observations[-1]


@dataclass(frozen=True, slots=True)
class Batch:
    """How far one batch raised a device's memory above where it started."""

    rise: int
    shapes: tuple[tuple[int, ...], ...] = ()  # empty where the framework does not show batches
    record: bool = False  # it at least doubled the allocator's own all-time peak


@dataclass(frozen=True, slots=True)
class BatchPair:
    """The last batch of a pass over the data, and the hungriest of the usual ones."""

    phase: Phase
    device: str
    usual: Batch
    last: Batch
    first_pass: bool = False


@dataclass(frozen=True, slots=True)
class Progress:
    """Where the fit stands against its plan. None means unknown or unplanned."""

    epochs_done: float = 0.0
    planned_epochs: float | None = None
    steps_per_epoch: int | None = None
    steps_left: int | None = None  # in the whole fit
