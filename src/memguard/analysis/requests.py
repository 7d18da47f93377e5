"""What may be asked of the probes. Asking spends nothing: the guard grants a request or not."""

from __future__ import annotations

from dataclasses import dataclass, field

from memguard.paths import Route
from memguard.records import HOST, Phase, Unit


@dataclass(frozen=True)
class Request:
    optional: bool = field(default=False, kw_only=True)  # no verdict rests on it


@dataclass(frozen=True)
class WalkOwners(Request):
    garbage: bool  # look for young garbage too


@dataclass(frozen=True)
class ReadWorkers(Request):
    pass


@dataclass(frozen=True)
class Rise:
    size: float
    small: int  # the part of it in Python's small objects, as the counters estimate it


@dataclass(frozen=True)
class SearchHeap(Request):
    libraries: bool  # False: for garbage only
    since: int = 0  # the observation at which the growth began
    harmless: Rise | None = None  # if garbage of that size would need no more than a note


@dataclass(frozen=True)
class FindPhase(Request):
    routes: tuple[Route, ...]


@dataclass(frozen=True)
class ReadSource(Request):
    route: Route
    phase: Phase


@dataclass(frozen=True)
class InspectLayers(Request):
    training: bool
    now: bool  # False: only get ready


@dataclass(frozen=True)
class LookInWorkers(Request):
    pass


@dataclass(frozen=True)
class ExplainNative(Request):
    searched: bool  # a search of the heap has found no holder
    phase: Phase = Phase.TRAIN
    device: str = HOST
    unit: Unit = "epoch"
    rate: float = 0.0  # bytes per ``unit``
