"""The walks: from the program's own roots, and through the whole heap."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from memguard.analysis.requests import Request, SearchHeap, WalkOwners
from memguard.analysis.thresholds import KEPT
from memguard.analysis.timeline import Timeline
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.counters.reader import Counters
from memguard.measure.walk.census import take_census
from memguard.measure.walk.garbage import InheritedGarbage
from memguard.measure.walk.heap_search import HeapSearch, can_list_old_objects
from memguard.records import HOST, Phase
from memguard.records.observations import Census, Clues, Observation


class OwnerWalks(Probe):
    part = "the walk"
    answers = WalkOwners

    def __init__(
        self, timeline: Timeline, counters: Counters, remark: Callable[[str], None]
    ) -> None:
        self._timeline, self._counters, self._remark = timeline, counters, remark
        self._inherited = InheritedGarbage()
        self._models: deque[weakref.ref[object]] = deque(maxlen=KEPT)
        self._model_number = 0

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, WalkOwners)
        last, previous = self._timeline.observations[-1], self._timeline.latest_walk
        if last.census and not request.old_garbage:
            return False
        if previous is None:
            self._inherited.measure()
        earlier = [id(model) for known in self._models if (model := known()) is not None]
        with self._counters.discounting_copies() if request.old_garbage else nullcontext():
            census = take_census(
                fit.subject(),
                fit.thread,
                garbage=request.garbage,
                young_only=not (request.old_garbage and can_list_old_objects(_room(last))),
                earlier_models=earlier,
                previous=previous and previous[1],
                model=self._model_number,
            )
        census = replace(census, has_old_garbage=request.old_garbage)
        self._timeline.amend(census=self.completed(census))
        return True

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        if ended is Phase.BETWEEN_FITS:
            model = fit.subject().model
            self._model_number += not self._models or self._models[-1]() is not model
            with suppress(TypeError):  # a plain dict of parameters
                if not any(known() is model for known in self._models):
                    self._models.append(weakref.ref(model))

    def completed(self, census: Census) -> Census:
        for skipped in census.skipped:
            self._remark(skipped)
        garbage = census.garbage and replace(census.garbage, inherited=self._inherited.size)
        return replace(census, garbage=garbage)


class HeapWalks(Probe):
    part = "the walk"
    answers = SearchHeap

    def __init__(
        self, timeline: Timeline, clues: Clues, counters: Counters, owners: OwnerWalks
    ) -> None:
        self._timeline, self._clues = timeline, clues
        self._counters, self._owners = counters, owners
        self._search = HeapSearch()

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, SearchHeap)
        series = self._timeline.observations
        if series[-1].heap or not series[-1].census:  # one pause at a time, beside an owner walk
            return False
        if not any(o.heap and o.at.serial >= request.since for o in series):
            self._search = HeapSearch()  # what was empty for an earlier suspicion need not be now
        room, libraries = _room(series[-1]), request.libraries
        with self._counters.discounting():
            if heap := self._search.walk(fit.subject(), fit.thread, room, libraries=libraries):
                heap = heap if heap.has_libraries else replace(heap, holdings={})
                self._timeline.amend(heap=self._owners.completed(heap))
        self._clues.can_search = heap is not None
        return True

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        self._clues.can_search = True  # there may be room again


def _room(observation: Observation) -> int | None:
    limit = observation.reading.memory[HOST].limit
    return limit.headroom if limit else None
