"""When to read the counters, and when to walk. It knows the counters, and nothing of verdicts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from memguard.analysis import thresholds
from memguard.analysis.thresholds import SUSPICION, TICK, Rules
from memguard.records import HOST
from memguard.records.observations import Gauge, Mark, Observation, Reading
from memguard.records.paths import Route
from memguard.records.units import MINUTE


class Due(NamedTuple):
    """Whichever comes first."""

    step: float = 0
    time: float = 0

    def has_come(self, step: int, time: float) -> bool:
        return step >= self.step or time >= self.time


class Pace:
    """One fit's next reading."""

    def __init__(self, rules: Rules, *, halts: bool) -> None:
        self.needed = Due()  # the steps until then could use the room. Nothing puts this one off
        self.wanted = Due()  # a tick, or sooner as the fit begins or memory climbs
        self._rules, self._halts = rules, halts
        self._read: tuple[int, Reading] | None = None  # the latest reading, and its step
        self._observed: tuple[int, Reading] | None = None  # ... that a cycle was run for
        self._per_step: dict[str, float] = {}  # by gauge: how fast it has lately been filling

    def note_reading(
        self, reading: Reading, step: int, now: float, transients: Mapping[str, int]
    ) -> None:
        if self._read and self._read[1] is reading:
            return
        (then, before), self._read = self._read or (step, reading), (step, reading)
        steps, used = step - then, {gauge.name: gauge.limit.used for gauge in before.gauges}
        dues = [Due(math.inf, math.inf)]
        for gauge in reading.gauges:
            rise = (gauge.limit.used - used.get(gauge.name, gauge.limit.used)) / max(1, steps)
            lately = self._per_step.get(gauge.name, 0) / (SUSPICION if steps else 1)
            self._per_step[gauge.name] = max(rise, lately)
            dues += self._safe(gauge, gauge.limit.headroom - transients.get(gauge.name, 0))
        stride, seconds = map(min, zip(*dues, strict=True))
        self.needed = Due(step + max(1, stride - 1), now + seconds)
        if self._observed and self._rise_to(reading) >= self._rules.resident_floor:
            self.wanted = Due()

    def note_cycle(self, reading: Reading, step: int, now: float) -> None:
        steps, rise = step - (self._observed or [step])[0], self._rise_to(reading)
        stride = min(step, steps * self._rules.resident_floor / rise if rise > 0 else math.inf)
        self._observed, self.wanted = (step, reading), Due(step + max(1, stride), now + TICK)

    def _rise_to(self, reading: Reading) -> int:
        return _occupied(reading) - _occupied(self._observed[1]) if self._observed else 0

    def put_off(self, time: float) -> None:
        self.wanted = Due(math.inf, time)

    def _safe(self, gauge: Gauge, room: float) -> Iterator[Due]:
        """For how long it cannot fill. A stop must see a climb several times before it does."""
        if per_step := self._per_step[gauge.name]:
            yield Due(room / thresholds.REACH / per_step, math.inf)
        if gauge.is_general:
            room /= thresholds.SHORT_ROOM if self._halts else 1
            seconds = room / thresholds.FASTEST_WRITE if gauge.device == HOST else math.inf
            # Memory is reserved in no time, so there any step may take any amount.
            is_unbounded = self._halts and gauge.counts_reservations
            yield Due(0 if is_unbounded else room / thresholds.SUDDEN_LEAK, seconds)


class Need(IntEnum):
    NONE = 0
    WELCOME = 1  # if the budget has plenty
    NEEDED = 2


@dataclass(frozen=True)
class Walks:
    """Two of the three rules. The last, a walk before any warning, is asked for by the verdict."""

    series: Sequence[Observation]
    followed: Collection[Route]
    rules: Rules

    def by_schedule(self, *, is_open: bool, awaits_waste: bool) -> Need:
        """The counters do not show a state dict that goes stale, or growth behind a fall."""
        at, walked = self.series[-1].at, [o.at for o in self.series if o.census]
        if Mark.START in at.marks:
            return Need.NEEDED if is_open or not walked else Need.NONE

        def is_next_power(count: int, earlier: Iterator[int]) -> bool:
            return count.bit_length() > max(earlier, default=0).bit_length()

        is_routine = Mark.EPOCH in at.marks and is_next_power(
            at.epoch, (each.epoch for each in walked if Mark.EPOCH in each.marks)
        )
        if Mark.FIT in at.marks:
            ends = (each.fit for each in walked if Mark.FIT in each.marks)
            is_routine = is_routine or is_open or is_next_power(at.fit, ends)
            return Need.NEEDED if is_routine else Need.WELCOME
        is_early = not (at.is_boundary or at.validating) and all(
            each.epoch < at.epoch or each.is_boundary for each in walked
        )
        is_awaited = awaits_waste and (Mark.PASS in at.marks or (is_early and at.index > 0))
        if is_routine or is_awaited:
            return Need.NEEDED
        # A report lists the holders of a walk, and here none may come at the end.
        return Need.WELCOME if self.followed and self._is_fuller_than_at_any_walk else Need.NONE

    def by_counters(self) -> Need:
        """Whether what no followed route explains has moved since the walks at like moments."""
        at, rules = self.series[-1].at, self.rules
        if not self._like:
            return Need.NEEDED if at.is_boundary else Need.NONE
        fine = rules.named_floor if at.is_boundary else rules.notable / 2
        is_exact = at.is_boundary or Mark.PASS in at.marks
        return max(
            self._need(lambda r: r.total, fine, fine if is_exact else rules.substantial),
            self._need(_occupied, rules.resident_floor, rules.substantial),
        )

    @property
    def is_the_last_old(self) -> bool:
        """For a report on a running job. A reading may come some time after it is due."""
        last = next((o for o in reversed(self.series) if o.census), self.series[-1])
        age = self.series[-1].reading.time - last.reading.time
        return age >= thresholds.KEEPS_PACE * MINUTE

    @property
    def may_have_made_garbage(self) -> bool:
        """Enough for a note, or a finished fit. Looking costs as much as the walk."""
        *earlier, now = self._levels(lambda reading: reading.in_use, self._walked_or_warm)
        is_high = now - min(earlier, default=now) >= self.rules.notable
        return is_high or Mark.FIT in self.series[-1].at.marks

    def _need(self, counter: Callable[[Reading], int], least: float, surely: float) -> Need:
        """A record is always walked. That takes ever more, and a saw or noise sets few."""
        *earlier, now = self._levels(counter, self._like)
        since_low = earlier[earlier.index(min(earlier)) :]  # a clean-up makes all before it moot
        gain = abs(now - (since_low if now > since_low[0] else earlier)[0])
        beyond = max(now - max(since_low), since_low[0] - now)
        if beyond >= max(surely, thresholds.SHARE_THAT_EXPLAINS * gain):
            return Need.NEEDED
        has_moved = abs(now - earlier[-1]) >= max(least, thresholds.RISE_PER_WALK * gain)
        return Need.WELCOME if has_moved else Need.NONE

    def _levels(self, counter: Callable[[Reading], int], like: list[Observation]) -> list[int]:
        """At those, and now."""
        return [counter(o.reading) - o.size_at(self.followed) for o in (*like, self.series[-1])]

    @property
    def _is_fuller_than_at_any_walk(self) -> bool:
        fullest = max((o.reading.total for o in self.series if o.census), default=0)
        return self.series[-1].reading.total >= (1 + 1 / thresholds.SHORT_ROOM) * fullest

    @property
    def _walked_or_warm(self) -> list[Observation]:
        earlier = (o for o in self.series[:-1] if o.at.is_warm)
        return [o for o in earlier if o.census or Mark.WARM in o.at.marks]

    @property
    def _like(self) -> list[Observation]:
        at = self.series[-1].at
        like = [o for o in self._walked_or_warm if o.at.is_boundary == at.is_boundary]
        return [o for o in like if o.at.fit == at.fit] or like * at.is_boundary


def _occupied(reading: Reading) -> int:
    return sum(map(reading.occupied, reading.memory))
