"""What the user is told while the run goes on, and whether the run is asked to end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from memguard.analysis.ledger import Entry
from memguard.errors import LeakWarning
from memguard.guard import faults
from memguard.guard.fit import Halt
from memguard.guard.history import History
from memguard.records import Limit, Outcome, Status
from memguard.reporting import console, text
from memguard.units import format_bytes


class Announcer:
    def __init__(self, history: History) -> None:
        self.halt: Halt | None = None
        self._history = history
        self._warnings: list[str] = []
        self._closing = ""

    def tell(self, news: Iterable[Entry]) -> None:
        history = self._history
        for entry in dict.fromkeys(news):
            finding = entry.finding(history.rank)
            message = text.format_finding(finding, distributed=history.ranks > 1)
            if entry.status is Status.CONFIRMED and not entry.warned:
                entry.warned = True
                if history.config.on_leak == "raise":
                    halt = self.halt or Halt()
                    both = "\n".join(filter(None, (halt.message, message)))
                    self.halt = replace(halt, leaks=(*halt.leaks, finding), message=both)
                    continue
                self._warnings.append(message)
                if history.config.on_leak == "stop":
                    self.halt = self.halt or Halt()
            elif entry.status is Status.FIXED or (entry.status is Status.SETTLED and entry.warned):
                console.say(message)

    def tell_of_limit(self, device: str, limit: Limit) -> None:
        history = self._history
        stopping = history.config.on_limit == "stop"
        if stopping:
            self.halt = replace(self.halt or Halt(), save=True)
        if history.schedule.allows(("limit", device), 1):
            remark = (
                f"{device} memory is running out: {format_bytes(limit.used)} of "
                f"{format_bytes(limit.total)} ({limit.source}) is used, and rising"
            )
            history.remark(remark)
            advice = "stopping" if stopping else 'on_limit="stop" would save a checkpoint and stop'
            faults.warn(f"memguard: {remark}; {advice}")

    def speak(self) -> None:
        """Called outside any containment: a filter that makes errors of warnings is meant."""
        while self._warnings:
            console.warn(self._warnings.pop(0), LeakWarning)
        if self._closing:
            console.say(self._closing)
            self._closing = ""

    def close(self) -> None:
        """One line for a run. Further fits, and further ranks, speak only if they have news."""
        history, summary = self._history, self._history.summary()
        leaks = [(e.kind, e.cause.holder, e.status) for e in history.ledger.entries if e.is_leak]
        verdict = (leaks, summary.outcome is Outcome.STOPPED)
        if verdict != history.closed_with and (history.rank == 0 or leaks):
            folder = history.journal.folder if history.journal.written else None
            self._closing = text.format_closing(summary, folder)
        history.closed_with = verdict
