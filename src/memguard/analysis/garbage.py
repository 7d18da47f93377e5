"""Memory that waits for Python's collector: how much, and when that is worth a search."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memguard.analysis import thresholds
from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Bound, Cause, Row
from memguard.analysis.ledger import Ledger, bytes_per_unit
from memguard.analysis.thresholds import STANDS_OUT, SUSPICION, explains, is_room_short
from memguard.analysis.timeline import EPOCHS, FITS, Growth, Levels, Series
from memguard.records import Phase, Status
from memguard.records.observations import Garbage, Mark, Observation


def garbage_row(ledger: Ledger) -> Levels:
    """At each scan for it, with what its native objects take by the counters."""
    scans = [(o, garbage) for o in ledger.series if (garbage := o.garbage) and o.at.is_warm]
    if not scans:
        return []
    rest = [(o.at, o.unowned() - garbage.likely_size) for o, garbage in scans]
    each = bytes_per_unit([(o.at, garbage.natives) for o, garbage in scans], rest, strictly=True)
    least = min(o.reading.estimated for o in ledger.series if o.at.is_warm)
    return [
        (
            o.at,
            (g.likely_size + each * g.natives) * _times_the_sample(g, o.reading.estimated - least),
        )
        for o, g in scans
    ]


def _times_the_sample(garbage: Garbage, small: int) -> float:
    """A scan may have seen only a sample of the ``small`` bytes that Python's objects gained."""
    if not (garbage.is_sample and _is_light(garbage)):
        return 1
    return max(1, small / (garbage.objects * thresholds.COUNTED_PER_DEAD_OBJECT))


def _is_light(garbage: Garbage) -> bool:
    is_small = garbage.size < thresholds.LIGHT_OBJECT * garbage.objects
    return is_small and not garbage.models


def is_garbage(rest: Levels, growth: Growth, ledger: Ledger) -> bool:
    """Whether a scan put the rise down to garbage, and it has not doubled since."""
    row, base = garbage_row(ledger), growth.highs[0].level
    gains = {at.serial: level - base for at, level in rest}
    before = next((size for at, size in row if at is growth.start), 0)
    hides = {o.at.serial for o in ledger.series if o.garbage and o.garbage.natives}
    for at, size in row:
        gain = gains.get(at.serial, 0)
        share = thresholds.SHARE_THAT_EXPLAINS
        is_all = size - before >= (share if at.serial in hides else 1 - share) * gain
        if at.serial > growth.start.serial and is_all and STANDS_OUT * gain > growth.gain:
            return True
    return False


def waiting_garbage(ledger: Ledger) -> Iterator[Cause]:
    """Garbage from before the run is not its fault."""
    last, rules = ledger.last, ledger.rules
    if not ((garbage := last.garbage) and last.at.is_warm):
        return
    size = round(garbage_row(ledger)[-1][1])
    own = min(size - garbage.inherited, STANDS_OUT * _unowned_gain(ledger.series))
    is_light = _is_light(garbage) and size < thresholds.LIGHT_OBJECT * garbage.objects
    if own < (rules.large if is_light or garbage.is_sample else SUSPICION * rules.notable):
        return
    is_of_fits = garbage.models and last.at.fit > 1
    phase = Phase.BETWEEN_FITS if is_of_fits else _busiest_phase(ledger.series)
    bound = None if _matters(own, ledger) else Bound("Python will collect it", size)
    trend = Growth(window=FITS if is_of_fits else EPOCHS)
    yield Cause(Row.GARBAGE, size, phase, garbage.device, trend, bound=bound, garbage=garbage)


def may_hide_garbage(ledger: Ledger, entries: Sequence[Entry]) -> bool:
    """Whether enough may lie beyond the newest objects, which are all that a walk looks through."""
    last, gain = ledger.last, _unowned_gain(ledger.series)
    if not (last.census and last.at.is_boundary):
        return False
    searched = [o.unowned() for o in ledger.series if o.heap and o is not last]
    seen, since = (
        last.garbage.likely_size if last.garbage else 0,
        last.unowned() - [0, *searched][-1],
    )
    known = next((entry for entry in entries if entry.cause.row is Row.GARBAGE), None)
    if known and known.status is Status.SUSPECTED:  # it must be seen again
        is_due = known.cause.trend.window.ends_at(last.at)
        return is_due and since > 0 and not explains(seen, known.cause.retained)
    if any(e.is_leak and (e is known or e.cause.spans_fits) for e in entries):
        return False
    # The model just before this one may be garbage in any program that never collects.
    is_likely = known or (Mark.FIT in last.at.marks and last.census.stranded >= SUSPICION)
    is_news = not searched or explains(STANDS_OUT * since, gain)
    return bool(is_likely) and is_news and _matters(gain, ledger) and not _matters(seen, ledger)


def _unowned_gain(series: Series) -> int:
    """What the run has added that no variable holds, as of the latest walk."""
    levels = [o.unowned() for o in series if o.census]
    return levels[-1] - min(levels) if levels else 0


def _matters(size: float, ledger: Ledger) -> bool:
    return size >= ledger.rules.large or is_room_short(ledger.last.reading.headroom, size)


def _busiest_phase(series: Series) -> Phase:
    """The phase in which memory rose most since the last boundary."""
    earlier: Observation = next((o for o in reversed(series[:-1]) if o.at.is_boundary), series[0])
    changes = {p: net - earlier.by_phase.get(p, 0) for p, net in series[-1].by_phase.items()}
    changes.pop(Phase.BETWEEN_FITS, None)
    return max(changes, key=changes.__getitem__, default=Phase.TRAIN)
