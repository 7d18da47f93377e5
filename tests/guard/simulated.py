"""Takes a monitor through a fit of a made-up process, as an adapter would."""

import warnings

from memguard.analysis.requests import FindPhase, ReadSource, SearchHeap, WalkOwners
from memguard.config import Config
from memguard.errors import LeakWarning
from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.guard.probes.base import Probe
from memguard.guard.probes.workers import Workers
from memguard.guard.state.history import History
from memguard.measure.walk.roots import Subject
from memguard.observations import Usage
from memguard.records import Outcome, Phase
from memguard.reporting import text
from memguard.units import GIB
from tests.simulated import Process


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
    """``usage`` is what the source does with every holder, and ``phase`` is when it does so."""

    def __init__(self, *, limit=64 * GIB, usage=None, phase=Phase.TRAIN, **options):
        super().__init__(limit)
        self._usage, self._phase = usage or Usage("train.py:7"), phase
        self.step = self.epoch = self.validations = self.walks = self.searches = 0
        self.warned_at = []  # steps
        self.history = history = History(
            Config(log_dir=None, **options), Fit(self.subject), self, lambda: self.seconds
        )
        history.probes = [
            _Answering(WalkOwners, self._walk),
            _Answering(SearchHeap, self._search),
            _Answering(FindPhase, self._find_phase),
            _Answering(ReadSource, self._read_source),
            Workers(history.series, self),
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

    def _walk(self, _request):
        self.walks += 1
        self.history.series.amend(census=self.walk())

    def _search(self, _request):
        last = self.history.series.observations[-1]
        if is_new := bool(last.census and not last.heap):
            self.searches += 1
            self.history.series.amend(heap=self.search())
        return is_new

    def _find_phase(self, request):
        self.history.clues.phases |= dict.fromkeys(request.routes, self._phase)

    def _read_source(self, request):
        usages, key = self.history.clues.usages, (request.route, request.phase)
        is_new, usages[key] = key not in usages, self._usage
        return is_new
