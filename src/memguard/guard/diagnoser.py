"""From an observation to verdicts: grant the requests, feed the answers back, and run the fixes."""

from __future__ import annotations

from collections.abc import Iterable

from memguard.analysis import thresholds
from memguard.analysis.assessment import assess
from memguard.analysis.requests import Request
from memguard.analysis.tracker import Entry
from memguard.fixes.runner import FixRunner
from memguard.guard.fit import Fit
from memguard.guard.pacing.fix_policy import turn_for
from memguard.guard.pacing.walk_policy import WalkPolicy
from memguard.guard.state.history import History
from memguard.observations import Progress
from memguard.records import Status

_Standing = tuple[int, Status, int]


class Diagnoser:
    def __init__(self, history: History, fit: Fit) -> None:
        self._history, self._fit = history, fit
        self._fixes = FixRunner(
            history.config,
            fit.subject,
            fit.thread,
            has_session=fit.has_session,
            read=lambda: history.readings.counters.read(thorough=True, insist=True),
            contain=history.faults.contain,
        )

    def policy(self, progress: Progress) -> WalkPolicy:
        history = self._history
        series, tracker = history.series.observations, history.tracker
        return WalkPolicy(series, progress, tracker.entries, tracker.leads, history.rules)

    def examine(self, progress: Progress, batch: object) -> list[Entry]:
        """Judge the latest observation. Returns the entries that the user should hear of."""
        history = self._history
        before = set(map(_standing, history.entries))
        with history.faults.contain("the analysis"):
            self.grant(self.policy(progress).requests())
            self._judge(progress)
        for entry in filter(_may_be_fixed, self._changed_since(before)):
            if entry.status is Status.CONFIRMED and entry.serial not in history.told.offers:
                with history.faults.contain("looking for a fix"):
                    history.told.offers[entry.serial] = self._fixes.offers(entry)
        self._fix(batch)
        return self._changed_since(before)

    def grant(self, requests: Iterable[Request]) -> bool:
        """Returns whether the analysis has something new to go on."""
        history, is_new = self._history, False
        for request in requests:
            task = type(request)
            if request.optional and not history.budget.affords(task, thresholds.OPTIONAL_SHARE):
                continue
            for probe in (probe for probe in history.probes if probe.answers is task):
                with (
                    history.faults.contain(probe.part),
                    history.budget.doing(task),
                ):
                    is_new |= probe.answer(request, self._fit)
        return is_new

    def _changed_since(self, before: set[_Standing]) -> list[Entry]:
        return [entry for entry in self._history.entries if _standing(entry) not in before]

    def _judge(self, progress: Progress) -> None:
        history, is_new = self._history, True
        while is_new:  # each probe answers a question once
            series, entries = history.series.observations, history.tracker.entries
            assessment = assess(series, progress, history.clues, entries, history.rules)
            is_new = self.grant(assessment.requests)
        history.tracker.note(assessment.growth, assessment.waste, series[-1], progress)

    def _fix(self, batch: object) -> None:
        history, has_run = self._history, False
        last, walk = history.series.observations[-1], history.series.latest_walk
        for entry in history.entries:
            is_fixable = _may_be_fixed(entry) and self._fixes.has_plan(entry)
            turn = is_fixable and turn_for(entry, last, history.rules)
            task = "fix", entry.cause.source
            if turn and (not turn.optional or history.budget.affords(task, thresholds.FIX_SHARE)):
                with history.budget.doing(task):
                    done = self._fixes.run(entry, last, batch, walk[1].holdings if walk else ())
                history.tracker.note_round(entry.serial, done)
                has_run = has_run or done is not None
        if has_run:
            history.readings.take(thorough=True, insist=True, is_ours=True)
            history.tell_probes(lambda probe: probe.end_phase(None, self._fit))


def _standing(entry: Entry) -> _Standing:
    return entry.serial, entry.status, entry.confirmed_in


def _may_be_fixed(entry: Entry) -> bool:
    """No fix touches the model in training."""
    return not entry.cause.total("live")
