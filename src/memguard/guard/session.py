"""What a callback and all its copies share: the settings, and the histories they took part in."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.analysis.thresholds import CALL_SITES
from memguard.config import Config
from memguard.guard.call_sites import history_for
from memguard.guard.faults import Faults
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.guard.monitor import Monitor
from memguard.interpreter import clocks, signals
from memguard.records import Finding
from memguard.reporting.log.child_reports import ChildReports
from memguard.reporting.report import Report


class Session:
    def __init__(self, config: Config, child_reports: ChildReports | None = None) -> None:
        self.config = config
        self.on_finding: Callable[[Finding], object] | None = None
        self.faults = Faults()  # those outside any fit
        self._child_reports = child_reports or ChildReports()
        self._histories: deque[History] = deque(maxlen=CALL_SITES)

    def __deepcopy__(self, _memo: object) -> Session:
        return self  # a tuner trains with copies, and the user reads the original's report

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.config, self._child_reports), {"on_finding": self.on_finding}

    @property
    def may_halt(self) -> bool:
        """Whether ranks have anything to agree on. It depends on the settings alone."""
        config = self.config
        return config.enabled and (config.on_leak != "warn" or config.on_limit != "warn")

    def begin(self, describe: Callable[[], Fit]) -> Monitor | None:
        """Start watching a fit. None means that it runs unwatched."""
        if self.config.enabled:
            with self.faults.contain("watching"):
                started = clocks.thread_time()
                fit = replace(describe(), on_finding=self.on_finding)
                history = history_for(self.config, fit)
                history.run_log.child_reports = self._child_reports
                if history not in self._histories:
                    self._histories.append(history)
                monitor = Monitor(history, fit)
                history.budget.spend(clocks.thread_time() - started)
                return monitor
        return None

    def report(self) -> Report:
        with signals.deferred():
            summaries, samples, log_dir = self._child_reports.collect()
            for history in list(self._histories):
                log = history.run_log
                others = log.read_others(earlier=history.resumed_at is not None)
                summaries += [*others[0], history.summary()]
                samples += [*log.samples, *others[1]]
                log_dir = log.folder if log.written or others[0] else log_dir
            return Report.merge(summaries, samples, log_dir)
