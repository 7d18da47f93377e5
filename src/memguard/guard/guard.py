"""What a callback and all its copies share: the settings, and the histories they took part in."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memguard import signals
from memguard.config import Config
from memguard.errors import LogError
from memguard.guard.call_sites import history_for
from memguard.guard.conductor import Conductor
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit, Halt
from memguard.guard.history import History
from memguard.guard.mailbox import Mailbox
from memguard.records import Sample, Summary
from memguard.reporting.logfile import read_run
from memguard.reporting.report import Report

_MOST_HISTORIES = 32
_AGREEING = "agreeing with the other ranks"


class Guard:
    def __init__(self, config: Config, mailbox: Mailbox | None = None) -> None:
        self.config = config
        self.faults = Faults()  # those outside any fit
        self._mailbox = mailbox or Mailbox()
        self._histories: deque[History] = deque(maxlen=_MOST_HISTORIES)

    def __deepcopy__(self, _memo: object) -> Guard:
        return self  # a tuner trains with copies, and the user reads the original's report

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.config, self._mailbox)

    @property
    def may_halt(self) -> bool:
        """Whether ranks have anything to agree on. It depends on the settings alone."""
        config = self.config
        return config.enabled and (config.on_leak != "warn" or config.on_limit != "warn")

    def agree(self, own: Halt | None, on_any_rank: Callable[[bool], bool]) -> Halt | None:
        """The halt that any rank wants. If they cannot agree, none may leave the others waiting."""
        if _AGREEING not in self.faults.failed:
            with self.faults.contain(_AGREEING, may_block=True):
                return Halt.among_ranks(own, on_any_rank)
        return None

    def begin(self, describe: Callable[[], Fit]) -> Conductor | None:
        """Start watching a fit. None means that it runs unwatched."""
        if self.config.enabled:
            with self.faults.contain("watching"):
                started, fit = time.perf_counter(), describe()
                history = history_for(self.config, fit)
                history.journal.mailbox = self._mailbox
                if history not in self._histories:
                    self._histories.append(history)
                conductor = Conductor(history, fit)
                history.schedule.seconds += time.perf_counter() - started
                return conductor
        return None

    def report(self) -> Report:
        with signals.deferred():
            return self._report()

    def _report(self) -> Report:
        summaries, samples, log_dir = self._mailbox.collect()
        for history in list(self._histories):
            others = _other_ranks(history)
            summaries += [history.summary(), *others[0]]
            samples += [*history.journal.samples, *others[1]]
            log_dir = history.journal.folder if history.journal.written or others[0] else log_dir
        return Report.merge(summaries, samples, log_dir)


def _other_ranks(history: History) -> tuple[list[Summary], list[Sample]]:
    if history.ranks > 1 and history.journal.folder is not None:
        with suppress(LogError):  # none has had reason to write
            summaries, samples = read_run(history.journal.folder)
            return (
                [summary for summary in summaries if summary.rank != history.rank],
                [sample for sample in samples if sample.rank != history.rank],
            )
    return [], []
