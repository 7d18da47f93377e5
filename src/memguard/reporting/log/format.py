"""The lines of a log file: a header, then samples and changes to the summary."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import psutil

from memguard.records import HOST, Summary

VERSION = 3  # each adds values that older readers refuse: here "outside_fit" and "second"
VERSION_KEY = "memguard_log"
SUFFIX = ".jsonl"

# A start time is derived from the boot time, which moves when the clock is corrected.
_START_TOLERANCE_SECONDS = 5


@dataclass(frozen=True)
class Author:
    """The process that writes a log. Its start time tells it from a later one with its pid."""

    host: str
    pid: int
    started: float

    @classmethod
    def current(cls) -> Author:
        process = psutil.Process()
        return cls(socket.gethostname(), process.pid, process.create_time())

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    def is_same(self, other: Author) -> bool:
        is_as_old = abs(self.started - other.started) <= _START_TOLERANCE_SECONDS
        return (self.host, self.pid) == (other.host, other.pid) and is_as_old

    def is_gone(self) -> bool:
        """False also where there is no telling, as from another host."""
        if not self.is_local:
            return False
        try:
            process = psutil.Process(self.pid)
            replaced = abs(process.create_time() - self.started) > _START_TOLERANCE_SECONDS
            return replaced or process.status() == psutil.STATUS_ZOMBIE
        except psutil.AccessDenied:
            return False
        except (psutil.NoSuchProcess, ValueError, TypeError, OverflowError):
            return True


def summary_changes(old: Summary | None, new: Summary) -> dict[str, Any]:
    """The fields that differ. Each finding is compared with the one that had its position."""
    changes = _changes(old, new)
    if old is not None and "findings" in changes:
        changes["findings"] = list(map(_changes, chain(old.findings, repeat(None)), new.findings))
    return changes


def apply_changes(summary: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The inverse of ``summary_changes``, on parsed JSON."""
    updated = {**summary, **changes}
    if "findings" in changes:
        earlier: Iterable[dict[str, Any]] = chain(summary.get("findings", ()), repeat({}))
        pairs = zip(earlier, changes["findings"], strict=False)
        updated["findings"] = [{**old, **new} for old, new in pairs]
    return updated


def migrate(summary: dict[str, Any]) -> dict[str, Any]:
    """A parsed summary of any release, with today's fields."""
    if summary.get("holders"):
        return summary
    # Format 1 has only ``largest``, with no device. That is known if the process had just one.
    device = "" if set(summary.get("breakdown", ())) - {HOST} else HOST
    largest = summary.get("largest", ())
    return {**summary, "holders": [{"path": p, "bytes": n, "device": device} for p, n in largest]}


def _changes(old: object, new: object) -> dict[str, Any]:
    if old is None:
        return dict(vars(new))
    before = vars(old)
    return {name: value for name, value in vars(new).items() if value != before[name]}
