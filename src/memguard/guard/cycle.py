"""All that follows a reading of the counters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from memguard.analysis.account import account_of, breakdown_of
from memguard.analysis.assessment import assess
from memguard.analysis.entry import Entry
from memguard.analysis.ledger import Ledger
from memguard.analysis.requests import ReadWorkers, Request, WalkOwners
from memguard.analysis.thresholds import RISE_PER_WALK, SUSPICION
from memguard.analysis.waste import awaits_waste
from memguard.fixes.runner import FixRunner
from memguard.guard.fit import Fit
from memguard.guard.fix_policy import is_on_trial, turn_for
from memguard.guard.history import History
from memguard.guard.limit_watch import LimitWatch
from memguard.guard.notifier import Notifier
from memguard.guard.position import Position
from memguard.guard.post_mortem import PostMortem
from memguard.guard.schedule import Need, Walks
from memguard.records import HOST, Phase, Status
from memguard.records.observations import Holding, Mark, Observation
from memguard.records.paths import Route

_Standing = tuple[int, Status, int]


class Cycle:
    def __init__(self, history: History, fit: Fit, position: Position, notifier: Notifier) -> None:
        self.limit = LimitWatch(history, fit, position, notifier)
        self.post_mortem = PostMortem(history, fit, position)
        self.awaits_waste = False  # in this epoch
        self._history, self._fit, self._position, self._notifier = history, fit, position, notifier
        self._followed: Mapping[Route, Holding] = {}
        self._judged_at = 0  # the step
        self._changes_seen = history.readings.changes
        self._fixes = FixRunner(
            history.config,
            fit.subject,
            fit.thread,
            has_session=fit.has_session,
            read=lambda: history.readings.counters.read(thorough=True, insist=True),
            contain=history.faults.contain,
        )

    def run(self, marks: Mark = Mark.NONE, batch: object = None) -> None:
        """For the latest reading: walk if due, judge by the ledger, fix and tell."""
        history = self._history
        before = set(map(_standing, history.entries))
        self._enter_in_the_timeline(marks)
        self.limit.note()
        with history.faults.contain("the analysis"):
            self._walk_if_due()
            if self._fit.is_outside and self._has_let_go_since_the_reading():
                history.timeline.retract()
                return
            if self._may_have_news():
                self._judge()
        if not self._fit.is_outside:  # there, the program's objects are in use on another thread
            self._fix(self._changed_since(before), batch)
        with history.faults.contain("reporting"):
            self._notifier.tell(news := self._changed_since(before))
        foreseen = None
        with history.faults.contain("the walk"), history.budget.doing(PostMortem):
            foreseen = self.post_mortem.foresee(history.readings.latest)
        history.if_killed = foreseen or history.if_killed
        self._write(has_news=bool(news or foreseen))
        on_trial = any(is_on_trial(entry, history.rules) for entry in history.entries)
        leaks = [e.cause.routes for e in history.entries if e.is_leak and e.is_open]
        lacks_phase = any(map(history.routes.has_yet_to_show_its_phase, leaks))
        history.budget.has_credit = history.tracker.is_undecided or on_trial or lacks_phase

    def read(self, *, thorough: bool = False, is_ours: bool = False) -> Phase | None:
        """The counters, and the routes that are followed. Returns the phase since the last time."""
        history = self._history
        is_early = history.timeline.now.boundaries <= SUSPICION * history.rules.patience
        is_wanted = is_early or history.tracker.is_undecided or history.budget.has_plenty
        insist = is_ours or (thorough and is_wanted)
        phase = history.readings.take(thorough=thorough, insist=insist, is_ours=is_ours)
        self._followed = {}
        with history.faults.contain("the walk"):
            # The limits may have been read since, without a look at the routes.
            gained_in = phase if history.readings.changes == self._changes_seen else None
            self._followed = history.routes.look(gained_in, history.epochs, self._count)
        self._changes_seen = history.readings.changes
        return phase

    def change_phase(self, phase: Phase, *, thorough: bool) -> None:
        history = self._history
        ended = self.read(thorough=thorough)
        self._add_sample()
        history.readings.phase = phase
        history.tell_probes(lambda probe: probe.end_phase(ended, self._fit))
        history.tell_probes(lambda probe: probe.begin_phase(phase, self._fit))
        if not thorough:
            history.flush()

    def begin_epoch(self) -> None:
        history = self._history
        ledger = Ledger(history.timeline.observations, history.rules)
        epoch = ledger.last.at.epoch + ledger.last.at.is_warm
        self.awaits_waste = awaits_waste(ledger, history.tracker.entries, epoch)

    def observe_death(self, error: BaseException, reserved: int) -> bool:
        """Returns whether it is one. ``reserved`` is the room that was set aside for this."""
        history = self._history
        history.readings.take(thorough=True, insist=True)
        if scene := self.post_mortem.explain(error, history.readings.latest, reserved):
            self._followed = {}
            self._enter_in_the_timeline(Mark.NONE)
            history.timeline.amend(census=scene.census)
            self._write(has_news=True)
        return scene is not None

    def draw_up_the_account(self) -> None:
        history = self._history
        ledger = Ledger(history.timeline.observations, history.rules)
        history.gains = account_of(ledger, history.tracker.entries)

    def close_the_account(self) -> None:
        """As the program ends. Nothing is judged, since its functions' variables are gone."""
        history = self._history
        self.draw_up_the_account()
        if history.gains:
            before = Ledger(list(history.timeline.observations), history.rules)
            self.read(thorough=True)
            self._enter_in_the_timeline(Mark.NONE)
            self._grant([WalkOwners()])
            at_exit = Ledger(history.timeline.observations, history.rules)
            history.gains = account_of(before, history.tracker.entries, at_exit)

    def record(self) -> None:
        """Write the latest reading out now."""
        if self._history.run_log.amend(self._history.readings.latest, is_news=True):
            self._add_sample()
        self._history.flush()

    def _enter_in_the_timeline(self, marks: Mark) -> None:
        history, readings = self._history, self._history.readings
        at = self._position.moment(history.timeline.now.serial + 1, marks)
        pairs, history.clues.batches = tuple(history.clues.batches), []
        facts = {"followed": self._followed, "by_phase": dict(readings.by_phase), "batches": pairs}
        history.timeline.add(Observation(at, readings.latest, **facts))  # type: ignore[arg-type]

    def _walk_if_due(self) -> None:
        history, now = self._history, self._history.timeline.now
        walks = Walks(history.timeline.observations, list(self._followed), history.rules)
        is_open = any(e.cause.holdings or e.status is not Status.BOUNDED for e in history.entries)
        need = walks.by_schedule(is_open=is_open, awaits_waste=self.awaits_waste)
        need = max(need, walks.by_counters() if now.is_warm else Need.NONE)
        # Garbage and stale state are not followed, so only another walk can bear them out.
        if now.is_boundary and any(e.sightings and not e.is_leak for e in history.entries):
            need = Need.NEEDED
        if history.run_log.written and walks.is_the_last_old:
            need = Need.NEEDED
        is_due = need is Need.NEEDED or (need is Need.WELCOME and history.budget.has_plenty)
        if now.is_warm and (is_due or history.budget.allows(ReadWorkers)):
            self._grant([ReadWorkers()])
        if is_due:
            self._grant([WalkOwners(garbage=walks.may_have_made_garbage)])
        last = history.timeline.observations[-1]
        named = last.census.totals.get(HOST, 0) if last.census and now.is_outside else 0
        if named > last.reading.occupied(HOST):  # the program ran on between the two
            self.read()
            reading = replace(history.readings.latest, workers=last.reading.workers)
            history.timeline.amend(reading=reading, followed=self._followed)

    def _has_let_go_since_the_reading(self) -> bool:
        """The counters would then show memory that no holder explains, and that is already free."""
        history, floor = self._history, self._history.rules.resident_floor
        latest, routes = history.timeline.observations[-2:], history.routes.followed
        if latest[0].size_at(routes) - latest[-1].size_at(routes) < floor:
            return False
        return latest[-1].reading.total - history.readings.counters.read().total >= floor

    def _may_have_news(self) -> bool:
        """Nothing new is found without a walk, and what has had its verdict changes slowly."""
        history, last = self._history, self._history.timeline.observations[-1]
        if last.census or last.batches or last.reading.workers or history.tracker.is_undecided:
            return True
        is_due = self._position.steps >= (1 + RISE_PER_WALK) * self._judged_at
        is_due = is_due or last.at.is_boundary or bool(history.clues.running_out)
        is_open = bool(last.followed) or any(entry.is_open for entry in history.tracker.entries)
        return is_open and is_due

    def _judge(self) -> None:
        history, progress, tracker = self._history, self._position.progress(), self._history.tracker
        self._judged_at = self._position.steps
        # An answer may raise another question. No probe is trusted to know when it has no more.
        asked: set[Request] = set()
        for rounds_left in reversed(range(len(history.probes) + 1)):
            ledger = Ledger(history.timeline.observations, history.rules)
            judged = assess(ledger, progress, history.clues, tracker)
            requests = [each for each in dict.fromkeys(judged.requests) if each not in asked]
            asked.update(requests)
            if not (rounds_left and self._grant(requests)):
                break
        tracker.note(judged.groups, judged.verdicts, judged.waste, ledger.last, progress)
        if ledger.last.census:
            walks = [o.census for o in ledger.series if o.census][-2:]
            history.routes.follow(tracker.leads, walks, self._count)
        if ledger.last.census or Mark.FIT in ledger.last.at.marks or self._fit.is_outside:
            self.draw_up_the_account()

    def _grant(self, requests: Iterable[Request]) -> bool:
        """Returns whether the analysis has something new to go on."""
        history, is_new = self._history, False
        for request in requests:
            for probe in (probe for probe in history.probes if probe.answers is type(request)):
                with history.faults.contain(probe.part), history.budget.doing(type(request)):
                    is_new |= probe.answer(request, self._fit)
        return is_new

    def _count(self, routes: Sequence[Route]) -> list[int]:
        return self._history.count_at(routes, self._fit)

    def _fix(self, news: Sequence[Entry], batch: object) -> None:
        history, has_run = self._history, False
        for entry in filter(_may_be_fixed, news):
            if entry.status is Status.CONFIRMED and entry.serial not in history.told.offers:
                with history.faults.contain("looking for a fix"), history.budget.doing("offer"):
                    history.told.offers[entry.serial] = self._fixes.offers(entry)
        last, walk = history.timeline.observations[-1], history.timeline.latest_walk
        for entry in filter(self._fixes.has_plan, filter(_may_be_fixed, history.entries)):
            need, task = turn_for(entry, last, history.rules), ("fix", entry.cause.row)
            if need is Need.NEEDED or (need is Need.WELCOME and history.budget.allows(task)):
                with history.budget.doing(task):
                    done = self._fixes.run(entry, last, batch, walk[1].holdings if walk else ())
                history.tracker.note_round(entry.serial, done)
                has_run = has_run or done is not None
        if has_run:
            history.routes.keep_only(history.tracker.leads)
            self.read(thorough=True, is_ours=True)
            history.tell_probes(lambda probe: probe.end_phase(None, self._fit))

    def _changed_since(self, before: set[_Standing]) -> list[Entry]:
        return [entry for entry in self._history.entries if _standing(entry) not in before]

    def _write(self, *, has_news: bool) -> None:
        history = self._history
        last = history.timeline.observations[-1]
        is_notable = bool(last.at.marks or last.census or has_news)
        if history.run_log.amend(last.reading, is_news=is_notable):
            self._add_sample()
            is_notable = True
        if last.census:
            parts = breakdown_of(last.census, last.reading, last.reading.workers or 0)
            history.run_log.note_breakdown(parts)
        if is_notable or not history.run_log.written:
            history.flush()

    def _add_sample(self) -> None:
        history, position = self._history, self._position
        reading, phase = history.readings.latest, history.readings.phase
        history.run_log.add(
            reading, phase, history.fits - 1, position.epoch, position.training.done
        )


def _standing(entry: Entry) -> _Standing:
    return entry.serial, entry.status, entry.confirmed_in


def _may_be_fixed(entry: Entry) -> bool:
    """No fix touches the model in training."""
    return not entry.cause.total("live")
