"""Naming what grows inside loader workers, by surveying one of each loader now and again later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from memguard.analysis import thresholds
from memguard.analysis.kinds import worker_advice
from memguard.analysis.requests import LookInWorkers, Request
from memguard.analysis.thresholds import Rules, explains
from memguard.analysis.timeline import Timeline
from memguard.guard.fit import Fit
from memguard.guard.probes.base import Probe
from memguard.measure.counters import workers
from memguard.measure.counters.reader import Counters
from memguard.measure.workers.visits import Visit, Worker, loader_workers
from memguard.records import Phase
from memguard.records.observations import Clues, Pointer
from memguard.records.surveys import Survey

_MOST_WALKS = 1 + thresholds.TRUST  # each holds up the next batch, and the first is a baseline


@dataclass
class _Inquiry:
    worker: Worker
    visit: Visit | None = None  # not yet answered
    asked_at: int = -1  # the step
    walks: int = 0  # answers that cost the worker a walk
    survey: Survey | None = None  # the latest that shows growth


class InsideWorkers(Probe):
    """It does nothing until growth in workers is suspected, and never waits for one."""

    part = "looking inside the workers"
    answers = LookInWorkers

    def __init__(
        self,
        timeline: Timeline,
        clues: Clues,
        counters: Counters,
        rules: Rules,
        remark: Callable[[str], None],
    ) -> None:
        self._timeline, self._clues, self._counters, self._remark = (
            timeline,
            clues,
            counters,
            remark,
        )
        self._least_gain = round(rules.unnamed_floor)
        self._room_needed = rules.substantial
        self._inquiries: dict[int, _Inquiry] = {}  # by pid
        self._children: set[int] = set()
        self._counts: list[int] = []  # of children, for as long as it has only risen
        self._searches = 0
        self._suspected_in = 0  # the epoch of the latest request

    def answer(self, request: Request, fit: Fit) -> bool:
        pointer: Pointer | None = worker_advice.ABANDONED_BATCHES
        if not self._is_left_by_ended_workers():
            self._suspected_in = self._timeline.now.epoch
            self._follow_children()
            self._collect()
            self._ask()
            pointer = self._pointer() or self._clues.in_workers
        is_new, self._clues.in_workers = pointer != self._clues.in_workers, pointer
        return is_new

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        self._collect()
        if self._inquiries and self._timeline.now.epoch <= self._suspected_in + 1:
            self._ask()

    def _is_left_by_ended_workers(self) -> bool:
        levels = [o.reading.workers for o in self._timeline.observations if o.reading.workers]
        abandoned = self._counters.read_abandoned()
        return bool(abandoned and levels) and explains(abandoned, levels[-1] - min(levels))

    def _follow_children(self) -> None:
        children = workers.children()
        if children == self._children:
            return
        has_risen = bool(self._counts) and len(children) > self._counts[-1]
        rises = self._counts[1:][-thresholds.SUSPICION :]
        self._counts = [*self._counts[:1], *rises, len(children)] if has_risen else [len(children)]
        self._inquiries = {pid: each for pid, each in self._inquiries.items() if pid in children}
        is_any_new, self._children = bool(children - self._children), children
        if is_any_new and self._searches < thresholds.RECENT:
            self._searches += 1
            known = {each.worker.loader for each in self._inquiries.values()}
            new = [w for w in loader_workers() if w.loader not in known and w.pid in children]
            self._inquiries |= {worker.pid: _Inquiry(worker) for worker in new}

    def _collect(self) -> None:
        for inquiry in self._inquiries.values():
            if inquiry.visit and (survey := inquiry.visit.survey()):
                inquiry.visit = None
                self._take(inquiry, survey)

    def _ask(self) -> None:
        step, room = self._timeline.now.step, self._timeline.observations[-1].reading.headroom
        if self._named() or room < self._room_needed:
            return
        for inquiry in self._inquiries.values():
            is_open = inquiry.walks < _MOST_WALKS
            if is_open and not inquiry.visit and step > inquiry.asked_at:
                inquiry.visit, inquiry.asked_at = Visit(inquiry.worker, self._least_gain), step

    def _take(self, inquiry: _Inquiry, survey: Survey) -> None:
        self._counters.discount_worker(inquiry.worker.pid, survey.cost)
        if survey.failure:
            inquiry.walks = _MOST_WALKS
            self._remark(f"a look inside a loader worker failed ({survey.failure})")
        elif survey.gain >= self._least_gain:
            inquiry.survey, inquiry.walks = survey, inquiry.walks + 1

    def _largest_survey(self) -> Survey | None:
        surveys = (each.survey for each in self._inquiries.values() if each.survey)
        return max(surveys, key=lambda survey: survey.gain, default=None)

    def _named(self) -> Pointer | None:
        survey = self._largest_survey()
        return worker_advice.pointer_for(survey) if survey else None

    def _pointer(self) -> Pointer | None:
        if named := self._named():
            return named
        if len(self._counts) > thresholds.SUSPICION:
            return worker_advice.pointer_for_children(self._counts[0], self._counts[-1])
        survey = self._largest_survey()
        return worker_advice.pointer_for_unnamed(survey) if survey else None
