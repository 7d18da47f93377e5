"""Memory that waits for Python's collector: how much, and when that is worth a search."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from memguard.analysis import thresholds
from memguard.analysis.evidence import Bound, Cause, Source
from memguard.analysis.requests import Rise
from memguard.analysis.thresholds import Thresholds, explains, is_room_short
from memguard.analysis.tracker import Entry
from memguard.analysis.trend import Trend
from memguard.analysis.views import Series
from memguard.observations import Census, Garbage, Mark, Observation
from memguard.records import Phase, Status, Unit


def unowned_gain(series: Series) -> int:
    """What the run has added that no variable holds, as of the latest walk."""
    levels = [o.unowned() for o in series if o.census]
    return levels[-1] - min(levels) if levels else 0


def would_matter(size: float, series: Series, rules: Thresholds) -> bool:
    return size >= rules.garbage_to_warn or is_room_short(series[-1].reading.headroom, size)


def waiting_garbage(series: Series, rules: Thresholds) -> Iterator[Cause]:
    """Garbage from before the run is not its fault."""
    last = series[-1]
    if not (garbage := _seen_at(last)):
        return
    size = garbage.likely_size
    own = min(size - garbage.inherited, 2 * unowned_gain(series))
    if own < (rules.garbage_to_warn if _is_light(garbage) else rules.garbage_floor):
        return
    unit: Unit = "fit" if garbage.models and last.at.fit > 1 else "epoch"
    phase = Phase.BETWEEN_FITS if unit == "fit" else _busiest_phase(series)
    bound = None if would_matter(own, series, rules) else Bound("Python will collect it")
    yield Cause(Source.GARBAGE, size, phase, garbage.device, unit, bound=bound, garbage=garbage)


def _seen_at(observation: Observation) -> Garbage | None:
    """The collector may come between the walk and the search, so either may have seen more."""
    seen = (c.garbage for c in (observation.heap, observation.census) if c and c.garbage)
    return max(seen, key=lambda garbage: garbage.likely_size, default=None)


def _is_light(garbage: Garbage) -> bool:
    return garbage.size < thresholds.LIGHT_OBJECT * garbage.objects and not garbage.models


def _busiest_phase(series: Series) -> Phase:
    """The phase in which memory rose most since the last boundary."""
    before = next((o for o in reversed(series[:-1]) if o.at.is_boundary), series[0]).by_phase
    changes = {phase: net - before.get(phase, 0) for phase, net in series[-1].by_phase.items()}
    changes.pop(Phase.BETWEEN_FITS, None)
    return max(changes, key=changes.__getitem__, default=Phase.TRAIN)


def is_explained_by(glance: Census, rise: Rise) -> bool:
    """Whether its garbage leaves nothing of a rise to search for."""
    return _is_all_of(_with_the_unseen(glance, rise.small), rise.size)


def harmless_rise(trend: Trend, series: Series, rules: Thresholds) -> Rise | None:
    """The rise, if that much garbage would need no more than a note."""
    if would_matter(trend.rise, series, rules):
        return None
    first = _during(trend, series)[0]
    return Rise(trend.rise, series[-1].reading.estimated - first.reading.estimated)


def is_garbage(trend: Trend, series: Series, rules: Thresholds) -> bool:
    """Whether the walks at its ends, or the latest search of the heap, put a rise down to garbage.

    Garbage that is made of small objects is taken to pile up as they do, while that is harmless.
    """
    since = _during(trend, series)
    first, last = (o.census and o.census.garbage for o in (since[0], since[-1]))
    if first and last:
        gained = replace(last, size=last.size - first.size, models=last.models - first.models)
        if _is_all_of(gained, trend.rise):
            return True
    if not (search := _latest_search(since)):
        return False
    searched, heap, garbage = search
    if not (rise := harmless_rise(trend, series, rules)):
        return explains(garbage.likely_size, trend.rise)
    then = searched.reading.estimated - since[0].reading.estimated
    piles_up = rules.named_floor <= then < rise.small and _is_light(garbage)
    found = _with_the_unseen(heap, then).likely_size
    return explains(found * (rise.small / then if piles_up else 1), rise.size)


def may_have_come_to_matter(series: Series, rules: Thresholds) -> bool:
    """Since the last walk, if all that was gained after garbage was last sized is more of it."""
    sized = ((o, garbage.likely_size) for o in reversed(series) if (garbage := _seen_at(o)))
    telling = (
        o.reading.in_use - size for o, size in sized if o.heap or size >= rules.garbage_floor
    )
    if (without := next(telling, None)) is None:
        return False
    walked = next(o for o in reversed(series) if o.census)
    before, now = (
        would_matter(o.reading.in_use - without, series, rules) for o in (walked, series[-1])
    )
    return now and not before


def _during(trend: Trend, series: Series) -> Series:
    return [o for o in series if o.at.serial >= trend.start.serial]


def _latest_search(series: Series) -> tuple[Observation, Census, Garbage] | None:
    last = next((o for o in reversed(series) if o.heap), None)
    return (
        (last, last.heap, last.heap.garbage) if last and last.heap and last.heap.garbage else None
    )


def _is_all_of(garbage: Garbage, rise: float) -> bool:
    if garbage.sized:
        return garbage.likely_size >= (1 - thresholds.SIZING_ERROR) * rise
    return explains(garbage.likely_size, rise)


def _with_the_unseen(search: Census, small: int) -> Garbage:
    """A scan that met little but garbage has seen only the newest part of it.

    That part is a sample of the ``small`` bytes of Python's own objects that had been gained.
    """
    garbage = search.garbage or Garbage()
    if not (2 * garbage.objects > search.objects and _is_light(garbage)):
        return garbage
    factor = max(1.0, small / (garbage.objects * thresholds.COUNTED_PER_DEAD_OBJECT))
    return replace(garbage, size=round(factor * garbage.size))


def may_hide_garbage(series: Series, entries: Sequence[Entry], rules: Thresholds) -> bool:
    """An owner walk sees only young garbage."""
    last = series[-1]
    if not (last.census and last.at.is_boundary):
        return False
    young = last.census.garbage.size if last.census.garbage else 0
    searched = [o.reading.in_use for o in series if o.heap]
    for entry in entries:
        if entry.cause.source is Source.GARBAGE and entry.status is not Status.BOUNDED:
            is_due = entry.cause.unit != "fit" or Mark.FIT in last.at.marks
            is_old = not explains(young, entry.cause.retained)
            has_risen = bool(searched) and last.reading.in_use > searched[-1]
            return entry.status is Status.SUSPECTED and is_due and is_old and has_risen
        if entry.cause.source is Source.GARBAGE and searched:  # a note, which may have outgrown it
            since = min(last.reading.in_use - searched[-1], unowned_gain(series))
            if entry.cause.retained + since >= rules.garbage_to_warn and since > young:
                return True
    # The model just before this one may be garbage in any program that never collects.
    if Mark.FIT not in last.at.marks or last.census.stranded < 2:
        return False
    if any(entry.is_leak and entry.cause.unit == "fit" for entry in entries):
        return False
    gain = unowned_gain(series)
    is_news = not searched or explains(2 * (last.reading.in_use - searched[-1]), gain)
    return is_news and would_matter(gain, series, rules) and not would_matter(young, series, rules)
