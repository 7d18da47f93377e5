"""What is claimed to end a growth. A claim with a number expires; one without is only a doubt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from memguard.analysis.evidence import Bound, Cause
from memguard.analysis.thresholds import KEEPS_PACE, LEEWAY, SUSPICION, TRUST
from memguard.analysis.trend import Point, kept_highs, level_at
from memguard.records import Phase
from memguard.records.observations import Mark, Moment, Progress, Release, Restraint


def find_bound(cause: Cause, now: Moment, progress: Progress) -> Bound | None:
    if cause.keeps_earlier_models:
        return None  # a few earlier models are already too many
    claims = [claim for claim in _claims(cause, now, progress) if claim]
    return min(claims, key=lambda claim: claim.size is None, default=None)


def _claims(cause: Cause, now: Moment, progress: Progress) -> Iterator[Bound | None]:
    yield cause.bound
    if cause.holdings:
        largest = cause.largest
        if all(holding.capacity is not None for holding in cause.holdings):
            yield _of_entries(cause, "it keeps", largest.capacity or 0, largest.entries)
        if largest.slots:
            yield _of_entries(cause, "it has slots for", largest.slots, largest.count)
        for restraint in cause.usage.restraints:
            yield _by_source(cause, restraint, now, progress)
        if largest.indices:
            words = "its keys are a dataset's indices, so it keeps"
            yield _of_entries(cause, words, largest.indices, largest.entries)
        if largest.feeds and cause.is_replaced:
            yield Bound("its data is replaced, and the old data is not kept")
    yield _dying_away(cause)


def _by_source(cause: Cause, restraint: Restraint, now: Moment, progress: Progress) -> Bound | None:
    line, largest = restraint.location, cause.largest
    if restraint.release is Release.INDEXES:
        words = f"{line} keys it by the dataset's index"
        if largest.indices:
            return _of_entries(cause, f"{words}, so it keeps", largest.indices, largest.entries)
        return Bound(words)
    if restraint.release is Release.REPLACES:
        return None if cause.gains_parts else Bound(f"{line} replaces it, and keeps nothing old")
    if restraint.release is Release.CLEARS:
        if _has_had_its_moment(restraint, cause.trend.highs[1].at, now):
            return None
        if progress.endless and restraint.every is None and cause.phase is Phase.TRAIN:
            return Bound(f"{line} may empty it, and has yet to")  # no epoch will end to refute it
        size = cause.retained + _until_cleared(cause, restraint, progress)
        return Bound(f"{line} empties it", size, within_pass=restraint.every is None)
    if restraint.entries is None or not largest.entries:
        return Bound(f"{line} may cap it, at a size that memguard cannot read")
    most = restraint.entries * max(1, largest.containers)
    if largest.entries > (1 + LEEWAY) * most:  # it may be trimmed only once in an epoch
        per_epoch = cause.trend.window.per_epoch(progress)
        between_trims = cause.entry_rate * per_epoch if per_epoch else most
        if largest.entries > (1 + LEEWAY) * most + between_trims:
            return None
        return Bound(f"{line} may cap it at {most:,} entries, and has yet to")
    return _of_entries(cause, f"{line} caps it at", most, largest.entries)


def _has_had_its_moment(clearing: Restraint, since: Moment, now: Moment) -> bool:
    """The line may sit in a branch that never runs."""
    if clearing.every is not None:
        in_epochs = clearing.phase is Phase.EPOCH_END
        passed = now.epoch - since.epoch if in_epochs else now.trained - since.trained
        has_had_a_pass = clearing.phase is Phase.TRAIN and now.epoch > since.epoch + 1
        return passed > clearing.every or has_had_a_pass  # its count starts anew in each
    if clearing.phase is Phase.VALIDATION and now.validations - since.validations > 1:
        return True
    return now.epoch > since.epoch or Mark.FIT in now.marks


def _until_cleared(cause: Cause, clearing: Restraint, progress: Progress) -> float:
    """What it will still gain."""
    trend, length = cause.trend, progress.steps_per_epoch
    per_epoch = trend.window.per_epoch(progress)
    if clearing.every is None:
        return trend.gain_left_in_pass(progress)
    if not (per_epoch and length):
        return max(0, trend.rate * clearing.every - trend.gain)
    epochs = clearing.every / (1 if clearing.phase is Phase.EPOCH_END else length)
    return max(0, trend.rate * per_epoch * epochs - trend.gain)


def _of_entries(cause: Cause, words: str, most: int, filled: int) -> Bound | None:
    """None once it has passed that number, or is full and gets larger all the same."""
    is_filling = filled < most or cause.entry_rate or cause.largest.slots
    if not is_filling or filled > (1 + LEEWAY) * most:  # the links of a chain count too
        return None
    return Bound(f"{words} {most:,} entries", cause.retained * max(1, most / max(1, filled)))


def _dying_away(cause: Cause) -> Bound | None:
    """Gains that fall by a steady ratio have a sum, as a cache's under a sampler with replacement.

    Those that fall ever more slowly, like a square root's, have none.
    """
    window, now = cause.trend.window, cause.trend.end
    levels = ((at, level) for at, level in cause.levels if at.serial <= now.serial)
    like = ((at, level) for at, level in levels if window.ends_at(at) or not at.is_warm)
    points = [Point(window.position(at), level, at) for at, level in like if at.fit == now.fit]
    if len(highs := kept_highs(points, cause.trend.floor)) <= TRUST:
        return None
    start, third = highs[0].position, (highs[-1].position - highs[0].position) / 3
    marks = [level_at(highs, start + n * third) for n in range(4)]
    first, second, last = (marks[n + 1] - marks[n] for n in range(3))
    if not 0 < last < second < first or last > KEEPS_PACE * max(second, KEEPS_PACE * first):
        return None
    if first - last <= SUSPICION * _burst(points, highs):
        return None  # steady growth may put one burst more into a third, and one less into another
    beyond_the_ratio = last - second * second / first
    if beyond_the_ratio > LEEWAY / 2 * (marks[-1] - marks[0]) or last > (1 - LEEWAY) * second:
        return None
    ratio = max(second / first, last / second)
    return Bound("its gains are dying away", cause.retained + last * ratio / (1 - ratio))


def _burst(points: Sequence[Point], highs: Sequence[Point]) -> float:
    """The least that it gains at once, if it pauses between rises."""
    during = [
        point for point in points if highs[0].position <= point.position <= highs[-1].position
    ]
    rises = (later.level - earlier.level for earlier, later in pairwise(highs))
    return min(rises) if len(during) > len(highs) else 0
