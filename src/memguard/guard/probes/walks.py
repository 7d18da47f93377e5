"""The walks: from the program's own roots, and through the whole heap."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from memguard.analysis import thresholds
from memguard.analysis.garbage import is_explained_by
from memguard.analysis.requests import Request, SearchHeap, WalkOwners
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.guard.state.series import SeriesStore
from memguard.measure.counters.reader import Counters
from memguard.measure.walk.census import take_census
from memguard.measure.walk.garbage import InheritedGarbage
from memguard.measure.walk.heap_search import HeapSearch
from memguard.observations import Census, Clues, Mark
from memguard.records import HOST, Phase


class OwnerWalks(Probe):
    part = "the walk"
    answers = WalkOwners

    def __init__(self, series: SeriesStore, remark: Callable[[str], None]) -> None:
        self._series, self._remark = series, remark
        self._inherited = InheritedGarbage()
        self._models: deque[weakref.ref[object]] = deque(maxlen=thresholds.WINDOWS_KEPT)
        self._model_number = 0

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, WalkOwners)
        at, previous = self._series.now, self._series.latest_walk
        if Mark.START in at.marks and at.fit == 1:
            self._inherited.measure()
        census = take_census(
            fit.subject(),
            fit.thread,
            garbage=request.garbage,
            earlier_models=[id(model) for known in self._models if (model := known()) is not None],
            previous=previous and previous[1],
            model=self._model_number,
        )
        self._series.amend(census=self.completed(census))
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
        self, series: SeriesStore, clues: Clues, counters: Counters, owners: OwnerWalks
    ) -> None:
        self._series, self._clues, self._counters, self._owners = series, clues, counters, owners
        self._search = HeapSearch()

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, SearchHeap)
        last = self._series.observations[-1]
        if last.heap or not last.census:  # one pause at a time, and beside an owner walk
            return False
        if not any(o.heap and o.at.serial >= request.since for o in self._series.observations):
            self._search = HeapSearch()  # what was empty for an earlier suspicion need not be now
        limit = last.reading.memory[HOST].limit
        room = limit.headroom if limit else None
        with self._counters.discounting():
            heap, rise = None, request.harmless
            if rise and not self._search.has_begun:
                heap = self._search.glance(fit.subject(), fit.thread, room)
            if not (heap and rise and is_explained_by(heap, rise)):
                libraries = request.libraries
                heap = self._search.walk(fit.subject(), fit.thread, room, libraries=libraries)
            if heap:
                heap = heap if heap.has_libraries else replace(heap, holdings={})
                self._series.amend(heap=self._owners.completed(heap))
        self._clues.can_search = heap is not None
        return True

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        self._clues.can_search = True  # there may be room again
