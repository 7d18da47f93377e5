"""What the user is told while the run goes on, and whether the run is asked to end."""

from __future__ import annotations

import atexit
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial

from memguard.analysis.entry import Entry
from memguard.analysis.limit_risk import Standing
from memguard.errors import LeakWarning
from memguard.guard import faults
from memguard.guard.call_sites import program_key
from memguard.guard.fit import Fit, Halt
from memguard.guard.history import History
from memguard.records import Finding, Outcome, Status
from memguard.records.observations import Gauge
from memguard.reporting import alerts, console, text
from memguard.reporting.limits import over_the_limit, running_out

_overdue: dict[Hashable, History] = {}  # by program: its latest fit ended with no line


class Notifier:
    """Speaks once for each change of status. Halts each fit in which a leak is confirmed anew."""

    def __init__(self, history: History, fit: Fit) -> None:
        self.halt: Halt | None = None
        self._history, self._told = history, history.told
        self._on_leak = history.config.on_leak if fit.can_halt else "warn"
        self._can_halt = fit.can_halt and fit.training
        self.halts_at_limit = history.config.on_limit != "warn" and self._can_halt
        self._is_training = fit.training
        self._on_finding = fit.on_finding
        self._statuses = {entry.serial: entry.status for entry in history.entries}
        self._unspoken: deque[Callable[[], object]] = deque()  # each may run the user's code
        self._closing = ""
        if fit.training:
            _overdue.clear()

    def tell(self, news: Iterable[Entry]) -> None:
        told = self._told
        for entry in news:
            finding = self._history.finding(entry)
            if self._on_finding and self._statuses.get(entry.serial) is not entry.status:
                self._unspoken.append(partial(self._on_finding, finding))
            self._statuses[entry.serial] = entry.status
            if entry.status is not Status.CONFIRMED:
                if entry.status is Status.FIXED or entry.serial in told.warned_of:
                    console.say(self._words(entry))
                told.warned_of.discard(entry.serial)
                continue
            told.has_warned = True
            if self._on_leak == "raise":
                self._unspoken.append(partial(alerts.log_confirmed, self._words(entry), finding))
                halt = self.halt or Halt()
                message = "\n".join(filter(None, (halt.message, self._words(entry))))
                self.halt = replace(halt, leaks=(*halt.leaks, finding), message=message)
                continue
            if entry.serial not in told.warned_of:
                self._unspoken.append(partial(_warn, self._words(entry), finding))
            told.warned_of.add(entry.serial)
            if self._on_leak == "stop":
                self.halt = self.halt or Halt()

    def tell_of_limit(self, danger: Standing) -> None:
        history, device = self._history, danger.gauge.device
        if self.halts_at_limit:
            self.halt = replace(self.halt or Halt(), save=True, danger=danger)
        if device not in self._told.limits:
            self._told.limits.add(device)
            self._told.has_warned = True
            history.remark(remark := running_out(danger.gauge, danger.transient))
            if self.halts_at_limit:
                remark += "; stopping" if history.config.on_limit == "stop" else "; saving the run"
            elif self._can_halt:
                remark += '; on_limit="stop" would save a checkpoint and stop'
            faults.warn(f"memguard: {remark}")

    def tell_of_excess(self, gauge: Gauge) -> None:
        """Only the user's own limit can be passed."""
        if gauge.name not in self._told.limits:
            self._told.limits.add(gauge.name)
            self._history.doubt(remark := over_the_limit(gauge))
            faults.warn(f"memguard: {remark}")

    def speak(self) -> None:
        """Called outside any containment: an error from a filter or ``on_finding`` is meant."""
        while self._unspoken:
            self._unspoken.popleft()()
        if self._closing:
            console.say(self._closing)
            self._closing = ""

    def close(self) -> None:
        """One line for a run. Further fits and ranks, and evaluations, speak only with news."""
        history = self._history
        grave = [e for e in history.entries if e.is_leak or e.status is Status.SUSPECTED]
        leaks = [(entry.serial, entry.status) for entry in grave]
        leaks += [(0, Status.SUSPECTED)] * bool(history.gains)
        is_unjudged = history.is_too_short and not leaks
        verdict = (leaks, history.outcome is not Outcome.FINISHED, is_unjudged)
        is_main = history.rank == 0 and self._is_training
        if verdict != self._told.closed_with and (is_main or leaks):
            self._closing = _closing_of(history)
            _overdue.clear()
        elif is_main:
            _overdue[program_key()] = history
        self._told.closed_with = verdict

    def _words(self, entry: Entry) -> str:
        history = self._history
        return text.format_finding(history.finding(entry), distributed=history.ranks > 1)


@atexit.register
def _close_a_loop_of_fits() -> None:
    """No fit knows that it is the last, and the line that an early one printed covers too few."""
    has_failed = hasattr(sys, "last_value") or any(each.death for each in History.alive())
    if (history := _overdue.get(program_key())) and not has_failed:
        console.say(_closing_of(history))


def _closing_of(history: History) -> str:
    folder = history.run_log.folder if history.run_log.written else None
    return text.format_closing(history.summary(), folder)


def _warn(words: str, finding: Finding) -> None:
    is_shown = alerts.log_confirmed(words, finding)
    console.warn(words, LeakWarning, finding.location, is_shown=is_shown)
