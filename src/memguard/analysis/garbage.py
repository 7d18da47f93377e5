"""Memory that waits for Python's collector: how much, and when that is worth a search."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from memguard.analysis import thresholds
from memguard.analysis.evidence import Bound, Cause, Source
from memguard.analysis.thresholds import Thresholds, explains, is_room_short
from memguard.analysis.tracker import Entry
from memguard.analysis.trend import Trend
from memguard.analysis.views import Series
from memguard.observations import Garbage, Mark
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
    census = last.heap or last.census
    if not (garbage := census and census.garbage):
        return
    size = garbage.likely_size
    own = min(size - garbage.inherited, 2 * unowned_gain(series))
    if own < (rules.garbage_to_warn if _is_light(garbage) else rules.garbage_floor):
        return
    unit: Unit = "fit" if garbage.models and last.at.fit > 1 else "epoch"
    phase = Phase.BETWEEN_FITS if unit == "fit" else _busiest_phase(series)
    bound = None if would_matter(own, series, rules) else Bound("Python will collect it")
    yield Cause(Source.GARBAGE, size, phase, garbage.device, unit, bound=bound, garbage=garbage)


def _is_light(garbage: Garbage) -> bool:
    return garbage.size < thresholds.LIGHT_OBJECT * garbage.objects and not garbage.models


def _busiest_phase(series: Series) -> Phase:
    """The phase in which memory rose most since the last boundary."""
    before = next((o for o in reversed(series[:-1]) if o.at.is_boundary), series[0]).by_phase
    changes = {phase: net - before.get(phase, 0) for phase, net in series[-1].by_phase.items()}
    changes.pop(Phase.BETWEEN_FITS, None)
    return max(changes, key=changes.__getitem__, default=Phase.TRAIN)


def is_all_of(garbage: Garbage | None, rise: float) -> bool:
    """Whether it leaves nothing of a rise to search for."""
    if garbage is None:
        return False
    if garbage.sized:
        return garbage.likely_size >= (1 - thresholds.SIZING_ERROR) * rise
    return explains(garbage.likely_size, rise)


def is_garbage(trend: Trend, series: Series, rules: Thresholds) -> bool:
    """Whether the walks at its ends, or the latest search of the heap, put a rise down to garbage.

    Garbage that is made of small objects is taken to pile up as they do, while that is harmless.
    """
    since = [o for o in series if o.at.serial >= trend.start.serial]
    first, last = (o.census and o.census.garbage for o in (since[0], since[-1]))
    if first and last:
        gained = replace(last, size=last.size - first.size, models=last.models - first.models)
        if is_all_of(gained, trend.rise):
            return True
    searched = next((o for o in reversed(since) if o.heap), None)
    if not (searched and searched.heap and (garbage := searched.heap.garbage)):
        return False
    then, now = (o.reading.estimated - since[0].reading.estimated for o in (searched, since[-1]))
    piles_up = rules.named_floor <= then < now and _is_light(garbage)
    factor = now / then if piles_up and not would_matter(trend.rise, series, rules) else 1
    return explains(factor * garbage.likely_size, trend.rise)


def may_have_come_to_matter(series: Series, rules: Thresholds) -> bool:
    """Since the last walk, if all that was gained after the last search is garbage as well."""
    searched = next((o for o in reversed(series) if o.heap), None)
    if not (searched and searched.heap and (garbage := searched.heap.garbage)):
        return False
    walked = next(o for o in reversed(series) if o.census)
    without = searched.reading.in_use - garbage.likely_size
    before, now = (
        would_matter(o.reading.in_use - without, series, rules) for o in (walked, series[-1])
    )
    return now and not before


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
    return is_news and would_matter(gain, series, rules)
