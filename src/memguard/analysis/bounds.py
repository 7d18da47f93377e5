"""Whether something in sight will end a holder's growth."""

from __future__ import annotations

from itertools import pairwise

from memguard.analysis import thresholds
from memguard.analysis.evidence import Bound, Cause
from memguard.observations import Mark, Moment, Progress, Release, Restraint
from memguard.records import Phase


def find_bound(cause: Cause, now: Moment, progress: Progress) -> Bound | None:
    if not cause.holdings or (cause.unit == "fit" and cause.total("models")):
        return cause.bound  # a few earlier models are already too many
    largest = cause.largest
    if cause.has_capacity:
        return _of_entries(cause, "it keeps", largest.capacity or 0)
    for restraint in cause.usage.restraints:
        if bound := _by_source(cause, restraint, now, progress):
            return bound
    if largest.indices:
        return _of_entries(cause, "its keys are a dataset's indices, so it keeps", largest.indices)
    if largest.feeds and not (cause.gains_parts or cause.usage.location):
        return Bound("its data is replaced, and the old data is not kept")
    return _dying_away(cause)


def _by_source(cause: Cause, restraint: Restraint, now: Moment, progress: Progress) -> Bound | None:
    line = restraint.location
    if restraint.release is Release.INDEXES:
        words = f"{line} keys it by the dataset's index"
        if cause.largest.indices:
            return _of_entries(cause, f"{words}, so it keeps", cause.largest.indices)
        return Bound(words)
    if restraint.release is Release.REPLACES:
        return None if cause.gains_parts else Bound(f"{line} replaces it, and keeps nothing old")
    if restraint.release is Release.CLEARS:
        if _has_had_its_moment(restraint, cause.trend.highs[1].at, now):
            return None
        return Bound(f"{line} empties it", within_pass=restraint.every is None)
    if restraint.entries is None or not cause.largest.entries:
        return Bound(f"{line} caps it")
    most = restraint.entries * max(1, cause.largest.containers)
    # It may be trimmed only once in an epoch.
    steps = progress.steps_per_epoch if cause.unit == "step" else 1
    between_trims = cause.entry_rate * steps if steps else most
    if cause.largest.entries > thresholds.CAP_SLACK * most + between_trims:
        return None
    return _of_entries(cause, f"{line} caps it at", most)


def _has_had_its_moment(clearing: Restraint, since: Moment, now: Moment) -> bool:
    """The line may sit in a branch that never runs."""
    if clearing.every is not None:
        in_epochs = clearing.phase is Phase.EPOCH_END
        passed = now.epoch - since.epoch if in_epochs else now.trained - since.trained
        return passed > clearing.every
    if clearing.phase is Phase.VALIDATION and now.validations - since.validations > 1:
        return True
    return now.epoch > since.epoch or Mark.FIT in now.marks


def _of_entries(cause: Cause, words: str, most: int) -> Bound:
    size = cause.retained * max(1.0, most / max(1, cause.largest.entries))
    return Bound(f"{words} {most:,} entries", size)


def _dying_away(cause: Cause) -> Bound | None:
    """As the gains of a cache do, under a sampler that draws with replacement."""
    gains = [gain for _, _, gain in cause.gains]
    if len(gains) < 2 or min(gains) <= 0 or any(b > a for a, b in pairwise(gains)):
        return None
    ratio = gains[-1] / gains[-2]
    if ratio > thresholds.STILL_DYING or gains[-1] > thresholds.KEEPS_PACE * gains[0]:
        return None
    before, last, _ = cause.gains[-1]
    to_come = (last.level - before.level) * ratio / (1 - ratio)
    return Bound("its gains are dying away", cause.retained + to_come)
