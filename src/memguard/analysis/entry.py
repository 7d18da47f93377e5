"""A cause with its status and its past. It is reported as a finding."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count

from memguard.analysis.evidence import Cause
from memguard.analysis.thresholds import explains
from memguard.records import FixResult, Forecast, Status
from memguard.records.observations import Round


@dataclass(frozen=True)
class Entry:
    """All that is known of one cause."""

    cause: Cause
    status: Status = Status.SUSPECTED
    serial: int = field(default_factory=count().__next__)
    ignored: bool = False  # kept all the same, since it explains the counters
    forecast: Forecast | None = None
    per_epoch: float | None = None  # its gain, once it has lasted an epoch
    confirmed_in: int = 0  # the latest fit that bore it out
    sightings: frozenset[object] = frozenset()  # of waste
    curve: tuple[tuple[float, int], ...] = ()
    rounds: tuple[Round, ...] = ()  # the first and the latest
    turns: int = 0  # that its fixes have had

    @property
    def is_leak(self) -> bool:
        return self.status in (Status.CONFIRMED, Status.FIXED)

    @property
    def is_open(self) -> bool:
        """Whether it grows, for all that is known."""
        return self.cause.grows and self.status is not Status.SETTLED and not self.is_being_fixed

    @property
    def is_followed(self) -> bool:
        """By its routes. The counters follow what a search found, or what has outgrown a walk."""
        cause = self.cause
        has_outgrown = self.is_leak and cause.total("cut") > 0
        return bool(cause.holdings) and not (cause.searched or has_outgrown)

    @property
    def fixes(self) -> tuple[FixResult, ...]:
        return self.rounds[-1].results if self.rounds else ()

    @property
    def is_being_fixed(self) -> bool:
        freed = sum(fix.freed_bytes for fix in self.fixes)
        return freed > 0 and explains(freed, self.per_window)

    @property
    def per_window(self) -> float:
        """What comes in one. Waste comes back whole."""
        return self.cause.trend.per_rise or self.cause.retained
