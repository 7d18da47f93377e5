"""What memguard reports, as frozen plain data: names, types, shapes and sizes, never values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

HOST = "cpu"

Unit = Literal["epoch", "fit", "step", "second"]


class Label(str, Enum):
    """An enum that compares equal to its plain string and prints as it."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Kind(Label):
    """What sort of leak a finding is. A cause gets the first kind that fits."""

    CHECKPOINT_RETAINED = "checkpoint-retained"
    BUFFER_GROWTH = "buffer-growth"
    GRAPH_RETAINED = "graph-retained"
    RETRACING = "retracing"
    FIT_LEFTOVER = "fit-leftover"
    VALIDATION_LEAK = "validation-leak"
    HOLDER_GROWTH = "holder-growth"
    CYCLE_GARBAGE = "cycle-garbage"
    WORKER_GROWTH = "worker-growth"
    BATCH_SPIKE = "batch-spike"
    NATIVE_GROWTH = "native-growth"
    FRAGMENTATION = "fragmentation"


class Status(Label):
    SUSPECTED = "suspected"
    CONFIRMED = "confirmed"
    FIXED = "fixed"
    SETTLED = "settled"
    BOUNDED = "bounded"


class Phase(Label):
    TRAIN = "train"
    VALIDATION = "validation"
    CHECKPOINT = "checkpoint"
    EPOCH_END = "epoch_end"
    BETWEEN_FITS = "between_fits"
    OUTSIDE = "outside_fit"


class DeathCause(Label):
    """What did not fit."""

    MODEL = "model"  # parameters, gradients and optimizer state
    STEP = "step"  # an ordinary step's activations
    BATCH = "batch"  # one that is larger than those before
    KEPT = "kept"  # what piled up
    COPY = "copy"  # a second copy of state
    OTHERS = "others"  # workers, other ranks or other processes


class Outcome(Label):
    """How a process's latest fit stands."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"  # by on_leak or on_limit
    RESTARTED = "restarted"  # saved for lack of room, to go on in a new process
    FAILED = "failed"
    OUT_OF_MEMORY = "out of memory"
    KILLED = "killed"  # a log says "running" and its process is gone


@dataclass(frozen=True)
class Limit:
    """A ceiling on memory, and how much of it is used by the ceiling's own way of counting."""

    source: str  # "memory_limit", "cgroup", "rlimit", "machine", "/dev/shm" or "device"
    total: int
    used: int

    @property
    def headroom(self) -> int:
        return max(0, self.total - self.used)


@dataclass(frozen=True)
class Memory:
    """One device's counters at one moment."""

    in_use: int  # allocated and not yet freed: says whether the run leaks
    resident: int  # anonymous RSS, or what a device's allocator reserves: says when it dies
    peak: int = 0  # the allocator's or the kernel's own high-water mark
    limit: Limit | None = None


@dataclass(frozen=True)
class Breakdown:
    """Where one device's memory is, in bytes. The parts add up to what a limit counts."""

    baseline: int = 0  # unexplained: the interpreter, libraries, workspaces
    parameters: int = 0
    buffers: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    other_tensors: int = 0  # that variables hold
    allocator_cache: int = 0  # what the allocator says is free, and has not given back
    other_objects: int = 0  # that variables hold
    workers: int = 0  # the private memory of child processes
    outside_allocator: int = 0  # on a card: the context, NCCL, other libraries' pools

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Sample:
    """The counters as one phase, or one slice of a long phase, ends."""

    time: float  # seconds since the Unix epoch
    phase: Phase
    memory: Mapping[str, Memory]  # by device: "cpu", "cuda:0", ...
    fit: int = 0
    epoch: int = 0
    step: int = 0
    workers: int | None = None  # private bytes of child processes, where they were read
    rank: int = 0
    breakdown: Mapping[str, Breakdown] = field(default_factory=dict)  # where there was a walk


@dataclass(frozen=True)
class Worker:
    """A child process, with the largest variable in it if it was looked into."""

    pid: int
    bytes: int  # private
    holder: str | None = None
    holder_bytes: int = 0


@dataclass(frozen=True)
class Neighbour:
    """Another process on a card that this one uses."""

    pid: int  # as the driver knows it
    bytes: int
    device: str


@dataclass(frozen=True)
class Holder:
    """A variable, and the memory that it keeps alive. No byte is charged to two of them."""

    path: str
    bytes: int
    device: str = HOST  # where most of it is
    rank: int = 0


@dataclass(frozen=True)
class Peak:
    """The most memory during one phase: resident on the host, and in use on any other device."""

    phase: Phase
    bytes: int
    device: str = HOST
    exact: bool = False  # False: the highest level that was seen, which it may have passed
    rank: int = 0
    task: str = ""  # as for a finding


@dataclass(frozen=True)
class Forecast:
    """When growth at the present rate reaches the tightest limit."""

    limit: Limit  # ``used`` includes what a step needs for a moment
    left: float  # in the finding's ``growth_per`` unit
    seconds: float  # from ``made_at``
    made_at: float  # seconds since the Unix epoch
    epoch: float | None = None  # epochs done by then, where the run has epochs of known length
    planned_epochs: float | None = None
    before_end: bool | None = None  # None: the run has no planned end


@dataclass(frozen=True)
class FixResult:
    """What one fix did about one finding, with bytes in use as measured around it."""

    name: str
    applied: bool  # False: it declined, and ``note`` says why
    note: str
    bytes_before: int = 0  # around the latest application that freed something
    bytes_after: int = 0
    freed_bytes: int = 0  # over all applications
    times: int = 0
    time: float = 0.0  # of the first application


@dataclass(frozen=True)
class Finding:
    """One cause of wasted memory."""

    kind: Kind
    status: Status
    phase: Phase
    holder: str | None = None
    location: str | None = None  # "path:line" of the statement that stores into the holder
    device: str = HOST
    rank: int = 0
    retained_bytes: int = 0
    growth_bytes: int = 0  # 0 for waste that does not grow
    growth_per: Unit = "epoch"
    help: str = ""
    fixes: tuple[FixResult, ...] = ()

    function: str | None = None  # the function around ``location``
    evidence: str = ""  # completes "28.0 MiB on cpu ...": "in 56 tensors, rising for 6 epochs"
    fix_hints: tuple[str, ...] = ()  # what the ``fix`` and ``drop`` options would do about it
    forecast: Forecast | None = None
    ranks: tuple[int, ...] = ()  # every rank with this cause, in a merged report
    curve: tuple[tuple[float, int], ...] = ()  # (time, bytes held), recent and bounded
    bound: str = ""  # what will end the growth, or why that is not enough
    task: str = ""  # what ran, where the phase's name would mislead: "prediction", "the loop"


@dataclass(frozen=True)
class Gain:
    """One part of an account: of what the process has gained, or of what it held as it died."""

    place: str  # completes "400.0 MiB ...": "in outputs (suspected)", "unexplained"
    bytes: int


@dataclass(frozen=True)
class Tensor:
    """One, or several that are alike and have the same holder."""

    holder: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int  # of each
    device: str = HOST
    count: int = 1
    is_saved: bool = False  # for backward, in the graph behind ``holder``


@dataclass(frozen=True)
class Death:
    """Why a run ran out of memory, where, and what to change."""

    cause: DeathCause
    location: str | None = None  # "path:line" of the user's own statement
    requested_bytes: int | None = None  # None where the error does not say, or there was none
    help: list[str] = field(default_factory=list)

    headline: str = ""
    device: str = HOST
    rank: int = 0
    time: float = 0.0
    function: str | None = None
    module: str | None = None  # the layer in which the allocation failed
    activity: str = ""  # "in the forward pass"
    phase: Phase = Phase.OUTSIDE
    limit: Limit | None = None
    batch: str = ""  # its shape, beside the earlier ones'
    holds: tuple[Gain, ...] = ()  # largest first
    largest: tuple[Tensor, ...] = ()
    is_certain: bool = True  # False: inferred from a kill, or from a vague error
    task: str = ""  # as for a finding


@dataclass(frozen=True)
class Summary:
    """All that one process has concluded so far."""

    rank: int = 0
    outcome: Outcome = Outcome.RUNNING
    phase: Phase = Phase.TRAIN  # the phase that the process was last in
    fits: int = 0
    epochs: int = 0  # over all fits
    too_short: bool = False  # too few epochs or fits to confirm growth that comes once in each
    findings: tuple[Finding, ...] = ()  # of every status
    breakdown: Mapping[str, Breakdown] = field(default_factory=dict)  # by device
    remarks: tuple[str, ...] = ()  # what could not be measured, where a checkpoint went, ...
    overhead_seconds: float = 0.0  # spent inside memguard's hooks and threads
    warned: bool = False  # of a leak, of a limit, or that memguard could not look
    watched: bool = True  # False: it saw no epoch, no step and no second fit
    resumed_at: float | None = None  # when it took up a run that was restarted
    holders: tuple[Holder, ...] = ()  # largest first
    peaks: tuple[Peak, ...] = ()
    gains: tuple[Gain, ...] = ()  # largest first. With any, there is no all-clear
    ranks: int = 1  # in the run. It speaks only for its own
    seconds: float | None = None  # that were watched, if it is of the program outside its fits
    walked_at: float = 0.0  # when ``breakdown`` and ``holders`` were true
    workers: tuple[Worker, ...] = ()  # largest first
    neighbours: tuple[Neighbour, ...] = ()  # largest first
    death: Death | None = None
    if_killed: Death | None = None  # as of the last look, since a kill leaves no time for one
    task: str = ""  # as for a finding
