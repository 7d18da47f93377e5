"""Everything memguard raises or warns with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memguard.records import Finding


class MemGuardError(Exception):
    """Base of every error that memguard raises on purpose."""


class ConfigError(MemGuardError, ValueError):
    """A setting or a settings file cannot be used."""


class LogError(MemGuardError):
    """A log is missing, foreign, or written by a newer release."""


class LeakError(MemGuardError):
    """A leak was confirmed under ``on_leak="raise"``."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)


class LimitError(MemGuardError):
    """A fit has no room, and an earlier one in this process was already stopped for that."""


class RestartError(MemGuardError):
    """Under ``on_limit="restart"``, the run cannot go on as the same run. Its state is kept."""


class LeakWarning(UserWarning):
    """A leak was confirmed."""


class MemGuardWarning(UserWarning):
    """Memory is running out, or a part of memguard failed. Training goes on."""
