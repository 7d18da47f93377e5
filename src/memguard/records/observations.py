"""What measuring hands to the analysis: frozen plain data that stays inside memguard."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto

from memguard.records import HOST, Breakdown, FixResult, Limit, Memory, Phase, Worker
from memguard.records.paths import Route
from memguard.records.units import KIB

SHARED_MEMORY = "/dev/shm"
Shapes = tuple[tuple[int, ...], ...]  # of the first few tensors in a batch


@dataclass(frozen=True, slots=True)
class Card:
    """What lies on a device beside this process's bytes in use."""

    idle: int = 0  # the allocator's cache
    split: int = 0  # the part of that between blocks in use, where the allocator counts it
    outside: int = 0  # this process's, past the allocator. 0: the driver does not say
    others: tuple[tuple[int, int], ...] = ()  # id and bytes of each other process, largest first
    setting: str = ""  # ``NAME=value`` against fragmentation, if there is one that is not on


@dataclass(frozen=True, slots=True)
class Cache:
    """The free blocks of a device's allocator."""

    whole: int = 0  # it can give these back, so they count as room
    split: int = 0  # they count as used, although a step's smaller blocks fit into them
    counts_splits: bool = True  # False: some of ``whole`` may be split
    runs_trials: bool = False  # peaks may be a library's trials, and only this shows a step's need

    def need_of(self, rise: int) -> int:
        """The room taken by a step that raised bytes in use so far. Its blocks are still here."""
        return max(0, rise - self.split, min(rise, self.whole))


@dataclass(frozen=True, slots=True)
class Gauge:
    """One limit, with the high-water mark of the counter that is most like its own."""

    name: str  # the same from reading to reading
    device: str
    limit: Limit
    peak: int = 0  # it changes when a step sets a record. 0: there is no such counter
    below_peak: int = 0  # how far usage is below it now
    cache: Cache | None = None  # on a device

    @property
    def is_general(self) -> bool:
        """Whether all that is allocated on the device counts towards it."""
        return self.limit.source != SHARED_MEMORY

    @property
    def counts_reservations(self) -> bool:
        """As opposed to pages, which count only once they are written to."""
        return self.device != HOST or self.limit.source == "rlimit"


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
    ours: int = 0  # resident memory that searches of the heap have left behind
    gauges: tuple[Gauge, ...] = ()
    # By device, what its allocator says is free and it does not give back. A GPU's cache is room.
    slack: Mapping[str, int] = field(default_factory=dict)
    pinned_cache: int = 0  # the part of the host's slack, and of ``shared``, that is pinned blocks
    cards: Mapping[str, Card] = field(default_factory=dict)  # by device, but for the host

    @property
    def in_use(self) -> int:
        return sum(memory.in_use for memory in self.memory.values())

    def allocated(self, device: str) -> int:
        """Bytes in use, with shared memory."""
        memory = self.memory.get(device)
        shared = self.shared - self.pinned_cache if device == HOST else 0
        return (memory.in_use if memory else 0) + shared

    def charged(self, device: str) -> int:
        """What a limit would count, whichever allocator has it. Child processes come on top."""
        memory = self.memory[device]
        if device == HOST:
            return memory.resident + self.shared - self.ours
        outside = self.cards[device].outside if device in self.cards else 0
        return memory.in_use + self.slack.get(device, 0) + outside

    def occupied(self, device: str) -> int:
        """The same, or more where blocks are allocated and not yet written to."""
        return max(self.allocated(device), self.charged(device))

    @property
    def total(self) -> int:
        """What is allocated on all devices."""
        return self.in_use + self.shared - self.pinned_cache

    @property
    def headroom(self) -> float:
        limits = (memory.limit for memory in self.memory.values() if memory.limit)
        return min((limit.headroom for limit in limits), default=float("inf"))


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
    cut: bool = False  # the walk's allowance ran out below it, so ``size`` is only a part
    linked: bool = False  # it is the head of a chain or a tree, whose links count as entries
    borrowed: bool = False  # most of its bytes have another owner too
    count: int = 0  # objects at the route itself
    slots: int = 0  # for them, in the container of fixed length that they are filling
    unwritten: int = 0  # the part of ``size`` that is pages of large blocks, not yet resident
    containers: int = 0
    capacity: int | None = None  # the most entries, as a deque's maxlen gives it
    indices: int | None = None  # its keys are shuffled integers from 0 to about this
    buffer: bool = False  # a registered buffer of the live model
    live: bool = False  # a part of the model in training, sized by its parameters
    metric: bool = False  # a state of a torchmetrics metric
    feeds: bool = False  # it lies in a dataset, a generator or a queue, on the way to the model
    waits: bool = False  # it is what a queue or a pool has yet to hand over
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
    inherited: int = 0  # how much of it may be from before the run
    natives: int = 0  # objects whose native memory no walk can size
    is_sample: bool = False  # the scan met little else, so it has seen only the newest part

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
    has_old_garbage: bool = False  # it was also looked for among the newest old objects
    unwritten: int = 0  # of all holdings
    orphans: Orphans | None = None
    stranded: int = 0  # models of earlier fits that are alive although the walk did not meet them
    state_dicts: int = 0  # dicts that alias the live model's tensors
    skipped: tuple[str, ...] = ()  # what it was not safe to read, in words for the report
    gaps: tuple[str, ...] = ()  # where a heap walk had to sample or stop; completes "it read"
    has_libraries: bool = False  # it got through every loaded module
    model: int = 0  # which one was in training: it changes when the object does
    model_parts: Mapping[Route, Holding] = field(default_factory=dict)  # once that has grown

    @property
    def model_size(self) -> int:
        """The part of ``totals`` that is in no holding."""
        return sum(b.parameters + b.gradients + b.optimizer_state for b in self.breakdown.values())

    def size_at(self, routes: Iterable[Route]) -> int:
        return _size_at(self.holdings, routes)


def _size_at(holdings: Mapping[Route, Holding], routes: Iterable[Route]) -> int:
    return sum(holdings[route].size for route in routes if route in holdings)


class Mark(Flag):
    """What has ended since the observation before."""

    NONE = 0
    START = auto()  # nothing yet: a fit is about to take its first batch
    WARM = auto()  # the fit's first step, which allocates gradients and optimizer state
    PASS = auto()  # the training pass, but for its last batch. Made only when a walk is wanted
    VALIDATION = auto()
    SAVE = auto()
    EPOCH = auto()
    FIT = auto()


# As numbers, since an operator on flags takes a microsecond, and every row asks at every point.
_BOUNDARIES = (Mark.VALIDATION | Mark.SAVE | Mark.EPOCH | Mark.FIT).value
_START = Mark.START.value


@dataclass(frozen=True, slots=True)
class Moment:
    """A place in the series. The counts run on from fit to fit."""

    serial: int = 0  # of the observation
    marks: Mark = Mark.NONE
    step: int = 0  # batches done, of any phase. A pass with no batches counts as one
    trained: int = 0  # those of training, or of an evaluation that stands alone
    index: int = 0  # those of this epoch's training
    epoch: int = 0  # begun
    fit: int = 0  # begun
    validations: int = 0  # ended
    boundaries: int = 0  # times that training has paused for a validation, a save or an epoch's end
    validating: bool = False
    is_outside: bool = False  # of any fit, where a step is a tenth of a second

    @property
    def is_boundary(self) -> bool:
        return bool(self.marks._value_ & _BOUNDARIES)

    @property
    def is_warm(self) -> bool:
        return not self.marks._value_ & _START

    @property
    def epochs_ended(self) -> int:
        return self.epoch - (Mark.EPOCH not in self.marks)


@dataclass(frozen=True, slots=True)
class Observation:
    at: Moment
    reading: Reading
    census: Census | None = None  # an owner walk
    heap: Census | None = None  # a heap walk
    followed: Mapping[Route, Holding] = field(default_factory=dict)  # sized by their counts
    by_phase: Mapping[Phase, int] = field(default_factory=dict)  # running net change of in_use
    batches: tuple[BatchPair, ...] = ()  # of the passes that have ended since the one before

    @property
    def holdings(self) -> Mapping[Route, Holding]:
        return self.census.holdings if self.census else self.followed

    def knows(self, routes: Iterable[Route]) -> bool:
        """A walk lists no route that holds next to nothing."""
        return self.census is not None or all(route in self.followed for route in routes)

    def size_at(self, routes: Iterable[Route]) -> int:
        return _size_at(self.holdings, routes)

    @property
    def garbage(self) -> Garbage | None:
        """The collector may come between the walk and the search, so either may have seen more."""
        seen = (each.garbage for each in (self.heap, self.census) if each and each.garbage)
        return max(seen, key=lambda garbage: garbage.likely_size, default=None)

    def unowned(self) -> int:
        """Bytes in use that the owner walk did not size."""
        return self.reading.in_use - (sum(self.census.totals.values()) if self.census else 0)


@dataclass(frozen=True, slots=True)
class Batch:
    """How far one batch raised a device's memory above where it started."""

    rise: int
    shapes: Shapes = ()  # empty where the framework does not show batches
    record: bool = False  # it at least doubled the allocator's own all-time peak
    kept: int = 0  # the part of the rise that was still there at its end


@dataclass(frozen=True, slots=True)
class BatchPair:
    """The last batch of a pass over the data, and the hungriest of the usual ones."""

    phase: Phase
    device: str
    usual: Batch
    last: Batch
    first_pass: bool = False
    again: bool = False  # the last batch of the pass before stands out from that usual one too


@dataclass(frozen=True, slots=True)
class Progress:
    """Where the fit stands against its plan. None means unknown or unplanned."""

    epochs_done: float = 0.0
    planned_epochs: float | None = None
    steps_per_epoch: int | None = None
    steps_left: int | None = None  # in the whole fit
    left_in_pass: int | None = None  # of training, or of validation during one
    endless: bool = False  # no batch will come round again, so no cache can pay off


class Release(Enum):
    """How the program's source keeps a holder from growing without end."""

    CAPS = auto()  # it compares the length with something, truncates or overwrites
    EVICTS = auto()  # or may, with nothing to say when
    CLEARS = auto()
    INDEXES = auto()  # its keys are a dataset's indices
    REPLACES = auto()  # each new value owes nothing to the last


@dataclass(frozen=True, slots=True)
class Restraint:
    release: Release
    location: str
    entries: int | None = None  # the cap on each container, if it could be worked out
    phase: Phase | None = None  # the hook that clears
    # The steps between two clearings: with ``TRAIN`` those of one pass, with ``EPOCH_END`` epochs.
    every: int | None = None


@dataclass(frozen=True, slots=True)
class Fields:
    """Of a container's entries, where those are records."""

    large: Route = ()  # the steps from an entry to what has nearly all of its bytes
    share: float = 0.0  # that this has
    with_graphs: tuple[str, ...] = ()  # the step to each field that holds an autograd graph


@dataclass(frozen=True, slots=True)
class Usage:
    """What the program's source does with a holder."""

    location: str | None = None  # "path:line" of the statement that stores into it
    function: str | None = None
    restraints: tuple[Restraint, ...] = ()
    is_selection: bool = False  # what is stored is picked from something else, and may be old
    is_drawn_from: bool = False  # entries are sampled or taken out, perhaps to be trained on
    classes: frozenset[str] = frozenset()  # libraries', on and below the route: "itertools.cycle"
    has_only_arrays: bool = False  # NumPy's or JAX's, which nobody calls tensors
    fields: Fields = Fields()


@dataclass(frozen=True, slots=True)
class Pointer:
    """What a probe has found out about growth that no walk of this process can name."""

    holder: str | None = None
    location: str | None = None  # "path:line"
    function: str | None = None
    evidence: str = ""
    remedy: str = ""


@dataclass
class Clues:
    """What the probes have learnt that belongs to no one moment. The analysis only reads it."""

    phases: dict[Route, Phase] = field(default_factory=dict)  # in which a holder is stored into
    usages: dict[tuple[Route, Phase], Usage] = field(default_factory=dict)
    # The part of what one container gains that another does not hold too.
    own_shares: dict[tuple[Route, Route], float] = field(default_factory=dict)
    layer: tuple[str | None, str] | None = None  # the one that leaks, and a note on the search
    in_workers: Pointer | None = None
    in_native_code: Pointer | None = None
    workers: tuple[Worker, ...] = ()  # largest first
    can_search: bool = True  # False: there was no room for a heap walk
    transients: dict[str, int] = field(default_factory=dict)  # by gauge: a step's passing need
    batches: list[BatchPair] = field(default_factory=list)  # for the next observation
    running_out: dict[str, int] = field(default_factory=dict)  # by device: the gain that led there


@dataclass(frozen=True, slots=True)
class Round:
    """One turn of the fixes for one finding."""

    at: Moment
    results: tuple[FixResult, ...]  # of each fix that has run, over all rounds so far
    before: int  # the process's memory, by the measure that the fixes are meant to lower
    after: int
    allocated: int  # on all devices, afterwards
    unfinished: bool = False
