"""Takes a monitor through a fit of a made-up process, as an adapter would."""

import warnings
from dataclasses import replace
from types import MappingProxyType

from memguard.analysis.requests import ReadSource, SearchHeap, WalkOwners
from memguard.config import Config
from memguard.errors import LeakWarning
from memguard.guard.budget import Bucket, Budget
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.guard.monitor import Monitor
from memguard.guard.probes.base import Probe
from memguard.guard.probes.workers import Workers
from memguard.measure.walk.roots import Subject
from memguard.records import Outcome, Phase
from memguard.records.observations import Usage
from memguard.records.scene import Scene
from memguard.records.units import GIB
from memguard.reporting import text
from tests.simulated import Process

# Seconds on the made-up clock, as a small Lightning run takes them.
HOOKS, READING, FOLLOWING, WALK, SEARCH = 0.000_015, 0.0005, 0.001, 0.02, 1.0
WRITING = 1 / (4 * GIB)  # for each new byte


class _Answering(Probe):
    part = "the walk"

    def __init__(self, answers, reply):
        self.answers, self.reply = answers, reply

    def answer(self, request, fit):
        return bool(self.reply(request))


def _nothing(run):
    pass


def keeping(size):
    return lambda run: run.add(size)


def leaking_natively(size):
    def leak(run):
        run.native += size

    return leak


class Run(Process):
    """``usage`` is what the source does with every holder, or by route with each."""

    by_worker = MappingProxyType({})

    def __init__(self, *, limit=64 * GIB, usage=None, **options):
        super().__init__(limit)
        self._usage = usage or Usage("train.py:7")
        self.step = self.epoch = self.validations = self.readings = self.walks = self.searches = 0
        self.spent = 0.0  # of the clock, by memguard
        self.warned_at = []  # steps
        config = Config(log_dir=None, **options)
        budget = Budget(config.overhead, Bucket(), lambda: self.seconds, lambda: self.spent)
        self.history = history = History(config, Fit(self.subject), self, budget)
        history.count_at, history.examine = self._count_at, self._examine
        history.probes = [
            _Answering(WalkOwners, self._walk),
            _Answering(SearchHeap, self._search),
            _Answering(ReadSource, self._read_source),
            Workers(history.timeline, history.clues, self, history.rules),
        ]

    def fit(
        self,
        epochs,
        steps,
        train=_nothing,
        *,
        validate=None,
        validate_every=None,
        end_epoch=_nothing,
        seconds=0.1,
        sized=True,
        endless=False,
    ):
        """The functions are given this run, for each batch or each epoch."""
        monitor = self.monitor = Monitor(self.history, Fit(self.subject, epochs=epochs))
        with warnings.catch_warnings(record=True) as self._heard:
            warnings.simplefilter("always", LeakWarning)
            for epoch in range(epochs):
                self.epoch = epoch
                monitor.begin_epoch(epoch, steps if sized else None, endless=endless)
                for index in range(steps):
                    monitor.begin_batch(index)
                    self._spend(HOOKS)
                    self._listen()
                    if monitor.halt:
                        monitor.end_fit(Outcome.STOPPED)
                        return self
                    train(self)
                    self.step, self.seconds = self.step + 1, self.seconds + seconds
                    monitor.end_batch(index, Phase.TRAIN)
                    if validate and (index + 1) % (validate_every or steps) == 0:
                        self._validate(validate)
                monitor.enter(Phase.EPOCH_END)
                end_epoch(self)
            monitor.end_fit()
            self._listen()
        return self

    def add(self, size, *place, **facts):
        super().add(size, *place, **facts)
        self.seconds += max(0, size) * WRITING * (self.source != "rlimit")

    def read(self, **options):
        self.readings += 1
        self._spend(READING)
        return super().read(**options)

    @property
    def findings(self):
        return self.history.summary().findings

    @property
    def finding(self):
        (only,) = self.findings
        return only

    @property
    def closing_line(self):
        return text.format_closing(self.history.summary(), None).splitlines()[0]

    def _validate(self, validate, batches=4):
        self.monitor.begin_validation(batches)
        for index in range(batches):
            self.monitor.begin_batch(index)
            validate(self)
            self.monitor.end_batch(index, Phase.VALIDATION)
        self.monitor.end_validation()
        self.validations += 1

    def _listen(self):
        self.warned_at += [self.step for w in self._heard if w.category is LeakWarning]
        self._heard.clear()

    def subject(self):
        return Subject(None)

    def _spend(self, seconds):
        self.seconds, self.spent = self.seconds + seconds, self.spent + seconds

    def _walk(self, request):
        last = self.history.timeline.observations[-1]
        if is_new := not last.census or request.old_garbage:
            self.walks += 1
            self._spend(WALK)
            census = replace(self.walk(), has_old_garbage=request.old_garbage)
            self.history.timeline.amend(census=census)
        return is_new

    def _search(self, _request):
        last = self.history.timeline.observations[-1]
        if is_new := bool(last.census and not last.heap):
            self.searches += 1
            self._spend(SEARCH)
            self.history.timeline.amend(heap=self.search())
        return is_new

    def _examine(self, _fit, _find_calls):
        self._spend(WALK)
        return Scene(census=self.walk())

    def _count_at(self, routes, _fit):
        self._spend(FOLLOWING)
        found = map(self.holdings.get, routes)
        return [(holding.entries or holding.size) if holding else 0 for holding in found]

    def _read_source(self, request):
        usages, key = self.history.clues.usages, (request.route, request.phase)
        usage = self._usage if isinstance(self._usage, Usage) else self._usage[request.route]
        is_new, usages[key] = key not in usages, usage
        return is_new
