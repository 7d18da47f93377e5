"""What may be asked of the probes. Asking spends nothing: the guard grants a request or not."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.records import Phase
from memguard.records.paths import Route


class Request:
    pass


@dataclass(frozen=True)
class WalkOwners(Request):
    garbage: bool = False  # look for it too, among the young objects
    old_garbage: bool = False  # ... and among the newest of those that have survived a collection


@dataclass(frozen=True)
class ReadWorkers(Request):
    pass


@dataclass(frozen=True)
class SearchHeap(Request):
    libraries: bool  # False: for garbage only
    since: int = 0  # the observation at which the growth began


@dataclass(frozen=True)
class ReadSource(Request):
    route: Route
    phase: Phase


@dataclass(frozen=True)
class CompareEntries(Request):
    route: Route
    other: Route


@dataclass(frozen=True)
class InspectLayers(Request):
    training: bool
    now: bool  # False: only get ready


@dataclass(frozen=True)
class LookInWorkers(Request):
    pass


@dataclass(frozen=True)
class ExplainNative(Request):
    phase: Phase
    device: str
    per_batch: float  # bytes
    per_epoch: float
