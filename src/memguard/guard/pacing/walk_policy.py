"""When to walk. It is a function of the series alone, so load and speed change no verdict.

Every reason runs out by itself: it counts from the start, wants a larger rise each time, or
follows a cause only until that has had its verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from memguard.analysis import thresholds
from memguard.analysis.attribution import counter_trends
from memguard.analysis.evidence import Cause, Source
from memguard.analysis.requests import ReadWorkers, Request, WalkOwners
from memguard.analysis.static_waste import may_keep_graphs
from memguard.analysis.thresholds import OPENING, SUSPICION, Thresholds, explains
from memguard.analysis.tracker import Entry
from memguard.analysis.views import Series, position, views_of
from memguard.observations import Mark, Observation, Progress, Reading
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
            moved = abs(last.reading.in_use - (self._walked or [last])[-1].reading.in_use)
            garbage = Mark.PASS in last.at.marks or moved >= self.rules.notable / 4
            requests.append(WalkOwners(garbage, optional=not is_needed))
        return [ReadWorkers(optional=not (is_needed or self._follows_workers(last))), *requests]

    def looks(self, epoch: int) -> list[int]:
        """The training batches of this epoch before which there may be reason to walk."""
        length, looks = self.progress.steps_per_epoch, [1] if self._awaits_graphs(epoch) else []
        if epoch == 1:
            far = [thresholds.LOOK_FACTOR**power for power in range(1, 12)]
            return looks + (far if length is None else [length // 2])
        followed = [c for c in self._fresh_leads if c.holdings and c.phase is Phase.TRAIN]
        if length and any(not cause.bound and not self._is_known(cause) for cause in followed):
            shares = enumerate(thresholds.LOOKS_INTO_A_PASS, start=1)
            hook = self.progress.batches_per_hook
            looks += [max(number * hook, int(share * length)) for number, share in shares]
        return looks

    def wants_end_of_pass(self, epoch: int) -> bool:
        """For waste that the epoch's end hides: graphs it lets go, a state dict that it renews."""
        if epoch <= OPENING or self._awaits_graphs(epoch):
            return True
        last = self._walked[-1] if self._walked else None
        is_known = any(entry.cause.total("stale") for entry in self.entries)
        is_new = last is not None and last.at.is_boundary and last.at.epoch == epoch - 1
        return bool(is_new and last and last.census and last.census.state_dicts and not is_known)

    def _reasons(self, last: Observation) -> Iterator[bool]:
        at = last.at
        if Mark.START in at.marks:
            yield at.fit == 1 or bool(self.leads or self.entries)
            return
        yield Mark.PASS in at.marks
        if at.is_boundary:
            yield Mark.EPOCH in at.marks and _is_routine(at.epoch)
            yield Mark.FIT in at.marks and (_is_routine(at.fit) or bool(self.leads or self.entries))
            yield Mark.VALIDATION in at.marks and at.validations <= OPENING
            yield any(cause.trend.windows <= self.rules.patience for cause in self._fresh_leads)
            yield any(e.status is Status.SUSPECTED and not e.cause.grows for e in self.entries)
            yield self._counters_have_begun_to_rise()
            like = [o for o in self._walked_in_fit if o.at.is_boundary] or self._walked_in_fit
            yield self._has_climbed(like, self.rules.named_floor, lambda reading: reading.total)
        else:
            yield self._is_time_for_a_look(last)
            for level in (lambda reading: reading.total, _occupied):
                yield self._has_climbed(self._walked_in_fit, self.rules.substantial, level)
        yield any(self._may_have_stopped(entry, last) for entry in self.entries)

    @cached_property
    def _walked(self) -> list[Observation]:
        return [observation for observation in self.series if observation.census]

    @cached_property
    def _walked_in_fit(self) -> list[Observation]:
        """With its start, which is a level to compare with also if it was not walked."""
        fit = self.series[-1].at.fit
        return [
            o for o in self.series if o.at.fit == fit and (o.census or Mark.START in o.at.marks)
        ]

    @cached_property
    def _fresh_leads(self) -> list[Cause]:
        """Those that rose on the way to the last boundary that was walked, or since."""
        since = [-1, -1, *(o.at.serial for o in self._walked if o.at.is_boundary)][-2]
        return [cause for cause in self.leads if cause.trend.highs[-1].at.serial > since]

    def _is_known(self, cause: Cause) -> bool:
        """In this fit: each trial that leaks must hear of it."""
        now = self.series[-1].at
        is_stale = now.epoch - cause.trend.start.epoch > 2 * self.rules.patience * now.fit
        closed = (e for e in self.entries if e.confirmed_in == now.fit or e.ignored)
        return is_stale or any(entry.cause.is_same_as(cause) for entry in closed)

    def _has_climbed(
        self, like: list[Observation], least: int, level: Callable[[Reading], int]
    ) -> bool:
        now = level(self.series[-1].reading)
        warm = [level(o.reading) for o in like if Mark.START not in o.at.marks]
        is_open = any(e.status is Status.SUSPECTED and not e.ignored for e in self.entries)
        share = thresholds.WATCHFUL_RISE if is_open else thresholds.CALM_RISE
        stride = max(least, share * (now - warm[0])) if warm else least
        return bool(like) and now >= max(level(o.reading) for o in like) + stride

    def _counters_have_begun_to_rise(self) -> bool:
        views = (view for view in views_of(self.series) if view.unit != "step")
        trends = (trend for view in views for trend in counter_trends(view, self.rules).values())
        most = self.rules.patience + thresholds.SEARCH_LEAD
        return any(SUSPICION <= trend.windows <= most for trend in trends)

    def _is_time_for_a_look(self, last: Observation) -> bool:
        at, before = last.at, (self._walked or [self.series[0]])[-1]
        since = before.at.index if before.at.epoch == at.epoch else 0
        if at.validating or not any(since < look <= at.index for look in self.looks(at.epoch)):
            return False
        return at.epoch > 1 or last.reading.total >= before.reading.total + self.rules.named_floor

    def _awaits_graphs(self, epoch: int) -> bool:
        ends = [o.census for o in self._walked if Mark.PASS in o.at.marks and o.census]
        is_known = any(entry.is_leak and entry.cause.has_graph for entry in self.entries)
        is_surveyed = bool(ends) and epoch <= thresholds.SURVEYED_PASSES and not is_known
        return is_surveyed and may_keep_graphs(ends[-1], self.rules)

    def _may_have_stopped(self, entry: Entry, last: Observation) -> bool:
        cause = entry.cause
        if not cause.grows or entry.status is Status.SETTLED or entry.is_being_fixed:
            return False
        if not self._walked or cause.source in (Source.WORKERS, Source.SLACK):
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


def _is_routine(count: int) -> bool:
    """Ever rarer, so that no long run goes unseen."""
    return count <= OPENING or count.bit_count() == 1


def _occupied(reading: Reading) -> int:
    return sum(map(reading.occupied, reading.memory))
