"""When to walk. It is a function of the series alone, and knows nothing of time or cost.

Every reason runs out by itself: it counts from the start, wants a larger rise each time, or
follows a cause only until that has had its verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from memguard.analysis import thresholds
from memguard.analysis.attribution import counter_trends
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.garbage import is_garbage, may_have_come_to_matter
from memguard.analysis.requests import ReadWorkers, Request, WalkOwners
from memguard.analysis.static_waste import may_keep_graphs
from memguard.analysis.thresholds import OPENING, SUSPICION, Thresholds, explains, is_room_short
from memguard.analysis.tracker import Entry
from memguard.analysis.trend import Trend, slope
from memguard.analysis.views import Series, ends_a, position, views_of
from memguard.observations import Mark, Moment, Observation, Progress, Reading
from memguard.records import Phase, Status


@dataclass(frozen=True)
class WalkPolicy:
    series: Series
    progress: Progress
    entries: Sequence[Entry]
    leads: Sequence[Cause]
    rules: Thresholds

    def requests(self) -> list[Request]:
        """For the latest observation."""
        last, requests = self.series[-1], list[Request]()
        is_needed = any(self._reasons(last))
        if is_needed or (last.at.is_boundary and any(e.is_leak for e in self.entries)):
            requests.append(WalkOwners(self._may_have_made_garbage(last), optional=not is_needed))
        if is_needed or self._follows_workers(last):
            return [ReadWorkers(), *requests]
        return [ReadWorkers(optional=True), *requests]

    def looks(self, epoch: int) -> list[int]:
        """The training batches of this epoch before which there may be reason to walk."""
        length, looks = self.progress.steps_per_epoch, [1] if self._awaits_graphs(epoch) else []
        if epoch == 1:
            far = [thresholds.LOOK_FACTOR**power for power in range(1, 12)]
            return looks + (far if length is None else [length // 2])
        followed = [c for c in self._fresh_leads if c.holdings and c.phase is Phase.TRAIN]
        unbounded = [c for c in followed if not c.bound or c.bound.within_pass]  # yet it is there
        if length and not all(self._is_known(c) or _rested_in_a_pass(c, epoch) for c in unbounded):
            shares = enumerate(thresholds.LOOKS_INTO_A_PASS, start=1)
            hook = self.progress.batches_per_hook
            looks += [max(number * hook, int(share * length)) for number, share in shares]
        return looks

    def wants_end_of_pass(self, epoch: int) -> bool:
        """For waste that the epoch's end hides: graphs it lets go, a state dict that it renews."""
        return epoch <= OPENING or self._awaits_graphs(epoch) or self._awaits_stale_state(epoch)

    def _reasons(self, last: Observation) -> Iterator[bool]:
        at, is_open = last.at, self._has_holders_or_leaks
        if Mark.START in at.marks:
            yield at.fit == 1 or is_open
            return
        if Mark.PASS in at.marks:
            yield self._awaits_graphs(at.epoch) or self._awaits_stale_state(at.epoch)
            yield self._gain_in_training(last) >= self.rules.notable / 2  # enough for kept graphs
        if at.is_boundary:
            yield Mark.EPOCH in at.marks and self._is_routine(lambda moment: moment.epoch)
            yield Mark.FIT in at.marks and (is_open or self._is_routine(lambda moment: moment.fit))
            yield Mark.VALIDATION in at.marks and at.validations <= OPENING and self._has_moved
            leads = (c for c in self._fresh_leads if c.unit != "fit" or Mark.FIT in at.marks)
            yield any(cause.trend.windows <= self.rules.patience for cause in leads)
            yield any(e.status is Status.SUSPECTED and not e.cause.grows for e in self.entries)
            yield self._counters_have_begun_to_rise()
            yield Mark.EPOCH in at.marks and self._is_suspect_drowned_out()
            yield may_have_come_to_matter(self.series, self.rules)
            like = [o for o in self._levels_in_fit if o.at.is_boundary]
            like = like or self._earlier_fits(at) or self._levels_in_fit
            yield self._has_climbed(like, self.rules.named_floor, lambda reading: reading.total)
        elif not self._is_harmless_warm_up(last):
            yield self._is_time_for_a_look(last)
            for level in (lambda reading: reading.total, _occupied):
                yield self._has_climbed(self._levels_in_fit, self.rules.substantial, level)
        yield any(self._may_have_stopped(entry, last) for entry in self.entries)

    @property
    def _has_holders_or_leaks(self) -> bool:
        """Which each fit must be compared for. A note on garbage is neither."""
        causes = (*self.leads, *(entry.cause for entry in self.entries))
        return any(cause.holdings for cause in causes) or any(
            entry.status is not Status.BOUNDED for entry in self.entries
        )

    def _is_routine(self, count: Callable[[Moment], int]) -> bool:
        """At each power of two or the first chance after it, so that no long run goes unseen.

        The counters do not show a state dict that goes stale, or growth behind a fall elsewhere.
        """
        now = count(self.series[-1].at)
        before = max((count(o.at) for o in self._walked if count(o.at) < now), default=0)
        return now.bit_length() > before.bit_length()

    @cached_property
    def _has_moved(self) -> bool:
        """Whether the counters may show anything that the last walk at a boundary did not."""
        now = self.series[-1].reading
        then = next((o.reading for o in reversed(self._walked) if o.at.is_boundary), None)
        if then is None or not (then.exact and now.exact):
            return True
        return abs(now.total - then.total) >= self.rules.named_floor / 2

    def _gain_in_training(self, last: Observation) -> int:
        """Over this fit's lowest level between two steps or, if there is none yet, its start."""
        in_fit = [o for o in self.series[:-1] if o.at.fit == last.at.fit]
        stepped = [o for o in in_fit if o.at.index and not (o.at.is_boundary or o.at.validating)]
        return last.reading.total - min(o.reading.total for o in stepped or in_fit[:1] or [last])

    def _is_harmless_warm_up(self, last: Observation) -> bool:
        if Mark.WARM not in last.at.marks:
            return False
        gain = thresholds.READINGS_BEFORE_LIMIT * self._gain_in_training(last)
        return not is_room_short(last.reading.headroom, gain)

    def _may_have_made_garbage(self, last: Observation) -> bool:
        """Enough for a note, or a finished fit. Looking costs as much as the walk."""
        if Mark.FIT in last.at.marks:
            return True
        now, warm = last.reading.in_use, [o for o in self.series if Mark.WARM in o.at.marks]
        earlier = [o for o in self._walked if not (warm and Mark.START in o.at.marks)] + warm
        has_moved = abs(now - (self._walked or [last])[-1].reading.in_use) >= self.rules.notable / 4
        is_high = any(now - o.reading.in_use >= self.rules.garbage_floor / 2 for o in earlier)
        return is_high and (has_moved or Mark.PASS in last.at.marks)

    @cached_property
    def _walked(self) -> list[Observation]:
        return [observation for observation in self.series if observation.census]

    @cached_property
    def _levels_in_fit(self) -> list[Observation]:
        """To compare with: its walks, and its first levels also if they were not walked."""
        *earlier, last = self.series
        first = Mark.START | Mark.WARM | Mark.CLEANUP
        in_fit = (o for o in earlier if o.at.fit == last.at.fit)
        since = (o for o in in_fit if o.at.cleanups == last.at.cleanups)
        return [o for o in since if o.census or first & o.at.marks]

    def _earlier_fits(self, now: Moment) -> list[Observation]:
        """For the end of a fit: the ends of others that were walked, since memory last fell."""
        ends = [o for o in self._walked if Mark.FIT in o.at.marks & now.marks]
        level = self.series[-1].reading.total
        return list(takewhile(lambda o: o.reading.total <= level, reversed(ends)))[::-1]

    @cached_property
    def _filling(self) -> list[Entry]:
        """Containers with a capacity. No walk could make more of their growth than a note."""
        return [e for e in self.entries if e.status is Status.BOUNDED and e.cause.has_capacity]

    @cached_property
    def _fresh_leads(self) -> list[Cause]:
        """Those that rose on the way to the last boundary that was walked, or since."""
        since = [-1, -1, *(o.at.serial for o in self._walked if o.at.is_boundary)][-2]
        fresh = (cause for cause in self.leads if cause.trend.highs[-1].at.serial > since)
        return [c for c in fresh if not any(e.cause.is_same_as(c) for e in self._filling)]

    def _is_known(self, cause: Cause) -> bool:
        """In this fit: each trial that leaks must hear of it."""
        now = self.series[-1].at
        is_stale = now.epoch - cause.trend.start.epoch > 2 * self.rules.patience * now.fit
        closed = (e for e in self.entries if e.confirmed_in == now.fit or e.ignored)
        return is_stale or any(entry.cause.is_same_as(cause) for entry in closed)

    def _has_climbed(
        self, like: list[Observation], least: int, level: Callable[[Reading], int]
    ) -> bool:
        if not like:
            return False
        last, then = self.series[-1], like[-1].at
        filling = [entry.cause for entry in self._filling]
        expected = sum(min(cause.growth_between(then, last.at), cause.to_come) for cause in filling)
        now = level(last.reading) - expected
        warm = [level(o.reading) for o in like if Mark.START not in o.at.marks]
        gain = now - warm[0] - sum(cause.retained for cause in filling) if warm else 0
        is_open = any(e.status is Status.SUSPECTED and not e.ignored for e in self.entries)
        stride = max(least, gain * (thresholds.WATCHFUL_RISE if is_open else thresholds.CALM_RISE))
        return now >= max(level(o.reading) for o in like) + stride

    def _counters_have_begun_to_rise(self) -> bool:
        views = (view for view in views_of(self.series) if view.unit != "step")
        trends = (trend for view in views for trend in counter_trends(view, self.rules).values())
        most = self.rules.patience + thresholds.SEARCH_LEAD
        expected = sum(entry.growth_per_epoch for entry in self._filling)
        return any(
            SUSPICION <= trend.windows <= most
            and trend.rate - expected >= self.rules.named_floor / 2
            and not is_garbage(trend, self.series, self.rules)
            and not self._has_led_nowhere(trend)
            for trend in trends
        )

    def _is_suspect_drowned_out(self) -> bool:
        """Beside a container that fills, the counters do not show when a leak strikes."""
        suspects = (e for e in self.entries if e.status is Status.SUSPECTED and not e.ignored)
        rates = (entry.growth_per_epoch for entry in suspects)
        return bool(self._filling) and any(rate >= self.rules.named_floor for rate in rates)

    def _has_led_nowhere(self, trend: Trend) -> bool:
        """The walks during it have found only garbage, or too little for a finding with no name."""
        walks = sum(o.at.serial >= trend.start.serial for o in self._walked if o.at.is_boundary)
        return walks >= OPENING and not self.leads

    def _is_time_for_a_look(self, last: Observation) -> bool:
        at, before = last.at, (self._walked or [self.series[0]])[-1]
        since = before.at.index if before.at.epoch == at.epoch else 0
        if at.validating or not any(since < look <= at.index for look in self.looks(at.epoch)):
            return False
        level = (self._levels_in_fit or [before])[-1].reading.total
        return at.epoch > 1 or last.reading.total >= level + self.rules.named_floor

    def _awaits_graphs(self, epoch: int) -> bool:
        ends = [o.census for o in self._walked if Mark.PASS in o.at.marks and o.census]
        is_known = any(entry.is_leak and entry.cause.has_graph for entry in self.entries)
        is_surveyed = bool(ends) and epoch <= thresholds.SURVEYED_PASSES and not is_known
        return is_surveyed and may_keep_graphs(ends[-1], self.rules)

    def _awaits_stale_state(self, epoch: int) -> bool:
        last = self._walked[-1] if self._walked else None
        is_known = any(entry.cause.total("stale") for entry in self.entries)
        is_new = last is not None and last.at.is_boundary and last.at.epoch == epoch - 1
        return bool(is_new and last and last.census and last.census.state_dicts and not is_known)

    def _may_have_stopped(self, entry: Entry, last: Observation) -> bool:
        cause = entry.cause
        if not cause.grows or entry.status is Status.SETTLED or entry.is_being_fixed:
            return False
        if not self._walked or cause.source in (Source.WORKERS, Source.SLACK):
            return False
        if not ends_a(cause.unit, last.at) or entry in self._filling:
            return False
        before = self._walked[-1]
        waited = position(cause.unit, last.at) - position(cause.unit, before.at)
        enough = cause.trend.span * (thresholds.WINDOWS_TO_SETTLE if entry.is_leak else 2)
        rise = last.reading.total - before.reading.total
        return waited >= enough and not explains(rise, cause.growth_between(before.at, last.at))

    def _follows_workers(self, last: Observation) -> bool:
        read = [(o.at, o.reading.workers) for o in self.series if o.reading.workers is not None]
        is_rising = len(read) > 1 and read[-1][1] - read[-2][1] >= self.rules.unnamed_floor
        is_known = any(e.is_leak and e.cause.source is Source.WORKERS for e in self.entries)
        if not last.at.is_boundary:  # the first pass may be the only one
            share = thresholds.CALM_RISE if is_rising and not is_known else thresholds.WORKERS_REST
            is_due = last.at.step >= (1 + share) * (read[-1][0].step if read else 0)
            return last.at.epoch == 1 and last.at.step > thresholds.WARM_UP_STEPS and is_due
        return last.at.boundaries <= OPENING + 1 or is_rising != is_known


def _rested_in_a_pass(cause: Cause, epoch: int) -> bool:
    """Between two looks, since it began to rise. It does not gain batch after batch."""
    since = cause.trend.highs[1].at.serial
    inside = [p for p in cause.levels if p.at.serial > since and p.at.epoch < epoch]
    looks = [p for p in inside if not p.at.is_boundary and not p.at.validating][-2:]
    return len(looks) == 2 and looks[0].at.epoch == looks[1].at.epoch and not slope(*looks)


def _occupied(reading: Reading) -> int:
    return sum(map(reading.occupied, reading.memory))
