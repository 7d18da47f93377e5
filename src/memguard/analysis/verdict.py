"""What the evidence for a growing cause amounts to. It asks steps, bytes and marks, never time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from memguard.analysis import thresholds
from memguard.analysis.evidence import Cause, Row
from memguard.analysis.thresholds import NOTABLE, SUSPICION, TRUST, Rules, explains, is_room_short
from memguard.analysis.trend import Point, level_at, rising, slope
from memguard.records import Forecast, Phase, Status
from memguard.records.observations import Mark, Moment, Progress
from memguard.records.units import MINUTE


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    now: Moment
    progress: Progress
    forecast: Forecast | None
    rules: Rules
    ran_out_after: int = 0  # the gain that has brought its device to a limit, if one has
    awaits_search: bool = False  # of the heap, which may yet find a holder

    @property
    def status(self) -> Status | None:
        """None: it is too early to say anything."""
        bound = self.cause.bound
        if not self._is_suspect():
            return None
        if self.cause.phase is Phase.OUTSIDE:  # loading data is growth too
            is_near = self._room * thresholds.SHORT_ROOM < self.cause.trend.gain or self.is_urgent
            is_proven = self.proof >= 1 and is_near and self.cause.to_come > self._room
        elif self._limit_comes_first():
            is_proven = True
        elif bound and bound.size is not None:
            return Status.BOUNDED if self._bound_fits() else Status.SUSPECTED
        else:
            is_proven = self.proof >= 1 and (self._is_a_threat() or not self._is_doubtful())
        can_wait = self.awaits_search and not (self.is_urgent or self.ran_out_after)
        return Status.CONFIRMED if is_proven and not can_wait else Status.SUSPECTED

    @property
    def proof(self) -> float:
        """How much it has shown of the evidence for a leak. At 1 that is complete."""
        trend, rules = self.cause.trend, self.rules
        if self.cause.phase is Phase.OUTSIDE:
            # The activations of one long step rise too, but in no container.
            lasted = trend.length / thresholds.LOOKS_PER_SECOND
            share = 1 if self.cause.entry_rate > 0 else lasted / MINUTE
            return min(trend.rises / rules.patience, share)
        if self._keeps_pace_in_the_next_pass() or self._is_kept_by_each_validation():
            return 1
        rounds = len({self._round(high.at) for high in trend.highs[1:]}) - (not trend.start.is_warm)
        proof = rounds / rules.patience
        if self._is_slow():
            return min(proof, trend.gain / (thresholds.SHORT_ROOM * NOTABLE * trend.floor))
        if self.progress.endless and self.cause.phase is Phase.TRAIN:  # no cache can pay off
            return max(proof, min(trend.rises, trend.gain / rules.substantial) / rules.patience)
        return proof

    @property
    def is_urgent(self) -> bool:
        return self._room < self.rules.patience * self.cause.trend.per_rise

    @property
    def _room(self) -> float:
        return self.forecast.limit.headroom if self.forecast else math.inf

    def _is_suspect(self) -> bool:
        cause, trend = self.cause, self.cause.trend
        if cause.is_replaced:  # batches of any size come in rising order now and then
            return self.proof >= 1
        if cause.phase is Phase.OUTSIDE:
            return trend.rises >= SUSPICION and trend.gain >= self.rules.substantial
        if trend.rises >= SUSPICION:
            return not self._is_slow() or trend.gain >= NOTABLE * trend.floor
        # One rise must do if there will be no second.
        has_outlived_a_pass = all(high.at.is_boundary for high in trend.highs if high.at.is_warm)
        if self.is_urgent and has_outlived_a_pass:
            return bool(cause.holdings) and cause.retained >= trend.gain + trend.per_rise / 2
        is_last = Mark.FIT in self.now.marks and trend.end.epoch == self.now.epoch
        is_large = cause.entry_rate > 0 and trend.gain >= self.rules.substantial
        return (is_last and is_large and not cause.spans_fits) or self.proof >= 1

    def _round(self, at: Moment) -> int:
        """A cache fills once in each pass of training; anything else, between boundaries."""
        return at.epoch if self.cause.phase is Phase.TRAIN else at.boundaries

    def _is_slow(self) -> bool:
        trend = self.cause.trend
        rounds = self._round(trend.end) - self._round(trend.start)
        return trend.gain < min(rounds, trend.length) * trend.floor

    def _is_doubtful(self) -> bool:
        """Source may evict it, or the allocator may reuse it."""
        return self.cause.bound is not None or self.cause.row is Row.SLACK

    def _is_a_threat(self) -> bool:
        if self.cause.row is not Row.SLACK:
            return is_room_short(self._room, self.cause.retained)
        within = thresholds.SLACK_THREAT * self.rules.patience * self.cause.trend.per_rise
        return self._room < within and self._may_reach_limit()

    def _bound_fits(self) -> bool:
        """A moment whose size is not yet known has the benefit of the doubt."""
        return not self._room < self.cause.to_come < math.inf

    def _may_reach_limit(self) -> bool:
        return self.forecast is not None and self.forecast.before_end is not False

    def _limit_comes_first(self) -> bool:
        """Before the bound, or before the end of the pass that would tell a leak from a cache."""
        cause, trend = self.cause, self.cause.trend
        if cause.to_come < math.inf:
            return self._may_reach_limit() and not self._bound_fits()
        if self.ran_out_after and explains(trend.gain, self.ran_out_after):
            return True
        if not (self.forecast and self._may_reach_limit()):
            return False
        if (left := trend.left_in_pass(self.progress)) is None:
            return self.is_urgent
        is_sure = self.is_urgent or (trend.rises >= self.rules.patience and not cause.bound)
        return is_sure and self.forecast.left < left

    def _keeps_pace_in_the_next_pass(self) -> bool:
        """Batch after batch, and at the pace of the pass before, which is not a cache's tail."""
        cause, now, length = self.cause, self.now, self.progress.steps_per_epoch
        if now.validating or not length or now.index < thresholds.INTO_A_PASS * length:
            return False
        levels = (
            (at, size) for at, size in cause.levels if at.fit == now.fit and not at.validating
        )
        points = [Point(at.trained, size, at) for at, size in levels]
        earlier = [point for point in points if point.at.epoch < now.epoch]
        inside = [p for p in points[len(earlier) : -1] if 0 < p.at.index < now.index]
        if len(earlier) < SUSPICION or not inside or points[-1].at is not now:
            return False
        end, last = earlier[-1], points[-1]
        begin = min(earlier[:-1], key=lambda point: abs(end.position - length - point.position))
        middle = min(inside, key=lambda point: abs(now.index / 2 - point.at.index))
        pace, halves = slope(begin, end), ((end, middle), (middle, last))
        noise = 0 if cause.holdings else self.rules.resident_floor
        halfway = level_at(earlier, (begin.position + end.position) / 2)
        return (
            pace * length >= cause.trend.floor
            and end.level - halfway >= thresholds.KEEPS_PACE * (halfway - begin.level)
            and slope(end, last) >= thresholds.KEEPS_PACE * pace
            and all(
                explains(slope(*half), pace) and explains(pace, slope(*half)) for half in halves
            )
            and all(later.level - earlier.level >= noise for earlier, later in halves)
            and bool(by_step := rising(points, cause.trend.floor).highs)
            and by_step[0].position < end.position
        )

    def _is_kept_by_each_validation(self) -> bool:
        """More than an entry a pass. The first may fill a cache, and the second be chance."""
        cause, trend = self.cause, self.cause.trend
        if not cause.holdings or cause.phase is not Phase.VALIDATION:
            return False
        passes = trend.end.validations - trend.start.validations
        entries = cause.entry_rate * trend.length
        is_once_a_pass = 0 < round(entries / max(1, passes) / len(cause.holdings)) <= 1
        return (
            len({high.at.validations for high in trend.highs}) > SUSPICION
            and trend.end.validations >= TRUST
            and not (is_once_a_pass or self._is_slow())
        )
