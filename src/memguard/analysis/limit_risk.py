"""The one model of the limit: a run dies when what is kept and what a step needs reach it.

Each limit is followed by its own way of counting, so workers and sibling ranks are included, and
a fix that does not lower that count cannot hide it.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

from memguard.analysis import thresholds
from memguard.analysis.save_size import COPIES_PER_SAVE
from memguard.analysis.thresholds import KEEPS_PACE
from memguard.records.observations import Gauge, Reading

_NOISE = thresholds.Rules().unnamed_floor  # whatever the user deems a leak, a limit counts it


@dataclass(frozen=True)
class Outlook:
    """What the run has yet to do, and what lies between deciding to stop and being done."""

    steps_left: int | None = None
    leaking: Collection[str] = ()  # the devices with a confirmed leak
    save: Mapping[str, int] = field(default_factory=dict)  # by device: the checkpoint's copy
    steps_to_halt: int = 1  # until every rank has heard of it
    # By device, what a validation pass leaves behind. One may come before the next chance to stop,
    # and the frameworks run another after it.
    validation: Mapping[str, int] = field(default_factory=dict)
    bounded: Mapping[str, int] = field(default_factory=dict)  # by device: gains that will not recur
    per_fit: Mapping[str, float] = field(default_factory=dict)  # by device: what each fit leaves
    # By device, what all growth that has been judged can still add before its bounds.
    to_come: Mapping[str, float] = field(default_factory=dict)
    whole_epoch: bool = False  # the next chance to stop is an epoch away
    saves_at_the_end: bool = False  # of ``steps_left``, whatever happens
    # By device, the leap and the gain per step of confirmed leaks that go on.
    leaks: Mapping[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Standing:
    """How one limit stood at the latest reading."""

    gauge: Gauge
    transient: int
    gained: int  # since the first steps
    spare: int = 0  # a new segment, which a step needs once a kept block splits one of its own

    @property
    def room(self) -> int:
        return self.gauge.limit.headroom - self.transient - self.spare


def level_of(gauge: Gauge) -> int:
    """Without a cache's pieces: what is kept splits a segment in one leap, and fills it unseen."""
    return gauge.limit.used - (gauge.cache.split if gauge.cache else 0)


class LimitRisk:
    """Follows one fit. A run that is full but flat is in no danger."""

    def __init__(self) -> None:
        self._climbs: dict[str, _Climb] = defaultdict(_Climb)
        self._needs: dict[str, _Need] = defaultdict(_Need)
        self._gauges: dict[str, Gauge] = {}
        self._step = 0

    def note(self, reading: Reading, step: int) -> None:
        before, self._gauges = self._gauges, {gauge.name: gauge for gauge in reading.gauges}
        steps, self._step = (self._step, step), step
        for name, gauge in self._gauges.items():
            if step > thresholds.SUSPICION:
                self._climbs[name].note(step, level_of(gauge))
            if name in before and gauge is not before[name]:
                self._needs[name].note(before[name], gauge, steps)

    def note_poll(self, rises: Mapping[str, int]) -> None:
        """How far one batch went, by device. An old record may hide that from the peak counters."""
        for name, gauge in self._gauges.items():
            if gauge.is_general and gauge.device in rises:
                self._needs[name].note_poll(gauge, rises[gauge.device])

    def end_epoch(self) -> None:
        for climb in self._climbs.values():
            climb.end_epoch()

    @property
    def transients(self) -> dict[str, int]:
        return {standing.gauge.name: standing.transient for standing in self.standings()}

    @property
    def rises(self) -> int:
        return max((climb.rises for climb in self._climbs.values()), default=0)

    @property
    def may_hide_a_transient(self) -> bool:
        """Whether a step that stays below an old record could need much of the room."""
        return any(
            not gauge.peak or gauge.limit.headroom < thresholds.REACH * gauge.below_peak
            for gauge in self._gauges.values()
            if gauge.is_general
        )

    def standings(self) -> Iterator[Standing]:
        for name, gauge in self._gauges.items():
            yield self._needs[name].standing(gauge, self._climbs[name].gained)

    def danger(self, outlook: Outlook) -> Standing | None:
        """The limit that may come before the next chance to stop, with room left to save."""
        near = (each for each in self.standings() if self._is_near(each, outlook))
        return min(near, key=lambda standing: standing.room, default=None)

    def _is_near(self, standing: Standing, outlook: Outlook) -> bool:
        gauge, climb, room = standing.gauge, self._climbs[standing.gauge.name], standing.room
        device = gauge.device if gauge.is_general else ""
        save = outlook.save.get(device, 0)
        if (
            per_fit := outlook.per_fit.get(device)
        ) and room < thresholds.NEXT_EPOCH * per_fit + save:
            return True
        again = climb.in_last_epoch - outlook.bounded.get(device, 0)
        if climb.leap.size and (again > 0 if outlook.whole_epoch else climb.goes_on()):
            if device not in outlook.leaking and not climb.could_take(room):
                return False
            leap, per_step = float(climb.leap.size), climb.per_step
        elif device in outlook.leaks and not outlook.whole_epoch and climb.is_below_an_old_high:
            leap, per_step = outlook.leaks[device]  # it climbs there without setting a record
            leap = min(leap, climb.largest_rise)  # a finding's may be that of a whole epoch
        else:
            return False
        reserve = 2.0 * max(leap, outlook.validation.get(device, 0))
        reserve += per_step * outlook.steps_to_halt + (thresholds.SPARE if device else 0)
        if outlook.whole_epoch:
            reserve += climb.below_high + thresholds.NEXT_EPOCH * again
        # A save comes between two steps. If it is far from fitting, an early stop gains nothing.
        if save <= COPIES_PER_SAVE * gauge.limit.headroom:
            reserve += max(0, save - standing.transient)
        to_come = math.inf if outlook.steps_left is None else per_step * outlook.steps_left
        if (
            device in outlook.to_come
            and outlook.bounded.get(device, 0) >= KEEPS_PACE * climb.gained
        ):
            to_come = min(to_come, outlook.to_come[device])
        return room < reserve and to_come + leap + save * outlook.saves_at_the_end >= room


class _Need:
    """The room under one limit that a step takes for a moment, or cannot use."""

    def __init__(self) -> None:
        self._seen = _Growing()  # by records, by polls, and by a cache that had to grow
        self._cached = _Matched()  # as far as a device's cache has the blocks for it
        self._segment = 0  # the most that its allocator has taken from the card at a time
        self._has_trials = False
        self._warm_split = 0

    def note(self, before: Gauge, now: Gauge, steps: tuple[int, int]) -> None:
        rise, is_warm = now.limit.used - before.limit.used, steps[1] > thresholds.SUSPICION
        # Only a new record belongs to a recent step. What was let go since is no transient.
        if (is_record := now.peak != before.peak) and is_warm:
            self._seen.add(now.below_peak + min(0, rise))
        if now.cache is None or before.cache is None:
            return
        cached = min(now.below_peak, now.cache.whole)
        taken = rise + now.cache.whole - before.cache.whole
        # An old record hides a step, but the cache grows only if a step has outgrown it. A climb
        # beside the allocator sets no record at all.
        is_beside = rise > 0 and now.below_peak == before.below_peak
        if not is_record and (taken > thresholds.SPARE or is_beside):
            self._seen.add(cached)
        if steps[0] <= thresholds.SUSPICION:
            self._warm_split = now.cache.split
        if steps[0]:  # the first step takes all of its segments at once
            self._segment = max(self._segment, taken)
            self._cached.add(cached)
            self._has_trials |= now.cache.runs_trials

    def note_poll(self, gauge: Gauge, rise: int) -> None:
        self._seen.add(gauge.cache.need_of(rise) if gauge.cache else rise)

    def standing(self, gauge: Gauge, gained: int) -> Standing:
        # A trial's workspace leaves the cache at once.
        need = (self._cached if self._has_trials else self._seen).size
        if gauge.cache is None:
            return Standing(gauge, need, gained)
        # A climb is taken to spoil no more room than it has used.
        most = min(need, max(0, gained, gained + gauge.cache.split - self._warm_split))
        if gauge.cache.counts_splits:
            return Standing(gauge, need, gained, min(most, self._segment))
        # Any free stretch may be just too short for the step's largest block.
        return Standing(gauge, need + min(most, need // thresholds.BLOCKS_PER_STEP), gained)


class _Matched:
    """The largest size that has been seen twice. A single one may be warm-up of any kind."""

    def __init__(self) -> None:
        self._largest = [0, 0]

    def add(self, size: int) -> None:
        self._largest = heapq.nlargest(2, [*self._largest, size])

    @property
    def size(self) -> int:
        return self._largest[1]

    @property
    def unmatched(self) -> int:
        return self._largest[0] - self._largest[1]


class _Growing(_Matched):
    """The next size, if its records rise evenly, as a concatenation of all that is kept does."""

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[int] = deque(maxlen=thresholds.TRUST)

    def add(self, size: int) -> None:
        if size >= self._largest[0] + _NOISE:
            self._records.append(size)
        super().add(size)

    @property
    def size(self) -> int:
        rises = [later - earlier for earlier, later in pairwise(self._records)]
        is_even = len(rises) > 1 and min(rises) >= KEEPS_PACE * max(rises)
        return self._records[-1] + rises[-1] if is_even else super().size


class _Climb:
    """The high-water mark of what is kept between steps."""

    def __init__(self) -> None:
        self.leap = _Matched()  # from one high to the next
        self.rises = self.in_last_epoch = 0
        self._highs: deque[tuple[int, int]] = deque(maxlen=2 * thresholds.TRUST)  # step, level
        self._step = self._first = self._level = 0
        self._by_last_epoch = 0, 0
        self._falls, self._rises = _Matched(), _Matched()

    def note(self, step: int, level: int) -> None:
        has_fallen = level < self._level
        self._rises.add(level - self._level if self._highs else 0)
        self._step, self._level = step, level
        if not self._highs:
            self._first = level
        elif -self.below_high < _NOISE:
            self._falls.add(self.below_high * has_fallen)
            return
        else:
            self.leap.add(-self.below_high)
            self.rises += 1
        self._highs.append((step, level))

    def end_epoch(self) -> None:
        """What has been let go since the high will only come back, and not add to it."""
        risen, gained = self._by_last_epoch
        self.in_last_epoch = min(self._risen - risen, self.gained - gained)
        self._by_last_epoch = self._risen, self.gained

    def goes_on(self) -> bool:
        """Whether the next rise is not overdue."""
        longest_wait = max(b[0] - a[0] for a, b in pairwise(self._highs))
        return self._step - self._highs[-1][0] <= longest_wait

    def could_take(self, room: int) -> bool:
        """Noise sets records too, and a little warm-up says nothing about a large room."""
        is_regular = self.rises >= thresholds.TRUST or room < self.leap.size
        lone_fall = min(self._falls.unmatched, thresholds.UNEVENNESS * self.leap.size)
        noise = thresholds.STANDS_OUT * (self._falls.size + lone_fall)
        return is_regular and self._risen > max(noise, room / thresholds.REACH)

    @property
    def gained(self) -> int:
        return self._level - self._first

    @property
    def largest_rise(self) -> int:
        """From one reading to the next, at any level."""
        return self._rises.size + self._rises.unmatched

    @property
    def below_high(self) -> int:
        return self._highs[-1][1] - self._level

    @property
    def is_below_an_old_high(self) -> bool:
        return bool(self._highs) and self.below_high >= _NOISE

    @property
    def per_step(self) -> float:
        rises = [(b[0] - a[0], min(self.leap.size, b[1] - a[1])) for a, b in pairwise(self._highs)]
        typical = median_low(rise / max(1, steps) for steps, rise in rises)
        return max(typical, sum(rise for _, rise in rises) / max(1, sum(n for n, _ in rises)))

    @property
    def _risen(self) -> int:
        return self._highs[-1][1] - self._first - self.leap.unmatched if self._highs else 0
