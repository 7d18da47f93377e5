"""What the program was doing, and what it held, when it ran out of memory or was about to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from memguard.records import Tensor
from memguard.records.observations import Census, Shapes, Usage
from memguard.records.paths import Route


class Shortage(Enum):
    """Which memory ran out."""

    HOST = "host"
    DEVICE = "device"
    SHARED = "shared"
    WORKER = "worker"  # a loader's was killed, which anyone may have done
    AMBIGUOUS = "ambiguous"  # the error has other causes too, unless a device had little room


@dataclass(frozen=True)
class Failure:
    """What an error says for itself."""

    shortage: Shortage
    card: int | None = None
    requested: int | None = None  # bytes


class Activity(Enum):
    """The value completes "where"."""

    BUILDING = "while building or moving the model"
    FORWARD = "in the forward pass"
    BACKWARD = "in the backward pass"
    UPDATE = "in the optimizer's step"
    STEP = "in a step"  # a compiled one, which has no frames inside
    LOADING = "while loading"
    SAVING = "while saving"
    COPYING = "while copying"
    OTHER = ""


@dataclass(frozen=True)
class Statement:
    """The user's own, on the innermost of their frames."""

    location: str | None = None
    function: str | None = None
    reads: frozenset[str] = frozenset()  # variables and attributes
    binds: frozenset[str] = frozenset()
    collector: str | None = None  # "path:line" of a comprehension or the like that is running


@dataclass(frozen=True)
class Training:
    """What the model needs, whether or not it has got it yet."""

    optimizer: str = ""  # its class
    trained: int = 0  # bytes of parameters
    state: int = 0  # that the optimizer keeps for those


@dataclass(frozen=True)
class Scene:
    statement: Statement = field(default_factory=Statement)
    activity: Activity = Activity.OTHER
    module: str | None = None  # the layer that was running
    progress: float = 1.0  # the share of the model's layers that the pass had reached
    inputs: Shapes = ()  # of the outermost module
    is_evaluating: bool = False  # the model is in that mode
    training: Training = field(default_factory=Training)
    census: Census = field(default_factory=Census)
    in_step: frozenset[str] = frozenset()  # the variables of the model's own running functions
    in_libraries: frozenset[str] = frozenset()  # those of libraries' functions
    usages: Mapping[Route, Usage] = field(default_factory=dict)  # of the largest holders
    tensors: tuple[Tensor, ...] = ()  # the largest
    shapes: Mapping[Route, tuple[int, ...]] = field(default_factory=dict)  # of the same


class BatchHistory(NamedTuple):
    """Of one source of batches."""

    name: str = ""  # of the largest tensor in the latest, if it has a key
    latest: tuple[int, ...] = ()
    largest: tuple[int, ...] = ()  # of those before
    earlier: int = 0
