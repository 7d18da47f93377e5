"""The ledger of one process: for each device, rows that add up to the total that a limit counts.

    total = model + holders + slack + unexplained, and on the host the workers

On a device, what lies outside the allocator is a row too. Unexplained memory is found by
subtraction. It includes garbage, and whatever a walk can name but not size.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import median_low

from memguard.analysis.thresholds import RECENT, RISE_PER_WALK, SUSPICION, TRUST, Rules, explains
from memguard.analysis.timeline import Levels, Series
from memguard.records import HOST
from memguard.records.observations import Holding, Mark, Moment, Observation
from memguard.records.paths import Route

Measure = Callable[[Holding, Holding], float]  # of the holding then, given the one now


class Ledger:
    """Each method gives one row's level at every observation that knows it."""

    def __init__(self, series: Series, rules: Rules) -> None:
        self.series, self.rules = series, rules
        self.last = series[-1]

    def held(self, holdings: Sequence[Holding], measure: Measure) -> Levels:
        """By walks, and by following the routes between them."""
        routes = [holding.route for holding in holdings]
        known = ((o.at, o.holdings) for o in self.series if o.knows(routes))
        return [
            (at, sum(measure(then, now) for now in holdings if (then := each.get(now.route))))
            for at, each in known
        ]

    def dated(self, levels: Levels) -> Levels:
        """With the last reading before a rise that only two distant walks have seen."""
        dated, places = list(levels[:1]), {o.at.serial: n for n, o in enumerate(self.series)}
        for (then, before), (now, after) in pairwise(levels):
            first, *between, last = self.series[places[then.serial] : places[now.serial] + 1]
            start, gain = first.reading.total, after - before
            if between and gain > 0 and explains(last.reading.total - start, gain):
                calm = [o for o in between if o.reading.total - start < RISE_PER_WALK * gain]
                ends = [o for o in calm if Mark.EPOCH in o.at.marks and o is not calm[-1]]
                dated += [(o.at, before) for o in (*ends[-1:], *calm[-1:])]
            dated.append((now, after))
        return dated

    def workers(self) -> Levels:
        return [(o.at, o.reading.workers) for o in self._warm if o.reading.workers is not None]

    def slack(self, device: str) -> Levels:
        return [(o.at, o.reading.slack[device]) for o in self._warm if device in o.reading.slack]

    def outside(self, device: str) -> Levels:
        cards = ((o.at, o.reading.cards.get(device)) for o in self._warm)
        return [(at, card.outside) for at, card in cards if card and card.outside]

    def total(self, device: str) -> Levels:
        return [(o.at, o.reading.charged(device)) for o in self._warm if device in o.reading.memory]

    def named(self, device: str, doubted: Collection[Route]) -> Levels:
        return [(o.at, _named(o, walk, device, doubted)) for o, walk in self._vouched]

    def unexplained(self, device: str, doubted: Collection[Route] = ()) -> Levels:
        """By the allocator's count, which is exact. ``doubted`` sizes do not come off."""
        return [
            (o.at, o.reading.memory[device].in_use - _named(o, walk, device, doubted))
            for o, walk in self._vouched
            if device in o.reading.memory and (o.reading.exact or device != HOST)
        ]

    def unexplained_pages(self, doubted: Collection[Route] = ()) -> Levels:
        """By the kernel's count, which is noisy, but includes shared memory and any allocator's."""
        return [
            (
                o.at,
                o.reading.charged(HOST)
                - o.reading.slack.get(HOST, 0)
                - _named(o, walk, HOST, doubted)
                + (walk.census.unwritten if walk.census else 0),
            )
            for o, walk in self._vouched
        ]

    def since(self, at: Moment) -> Series:
        return [o for o in self.series if o.at.serial >= at.serial]

    @cached_property
    def _warm(self) -> Series:
        """A fit's first step traces, compiles and fills buffers."""
        return [o for o in self.series if Mark.START not in o.at.marks]

    @cached_property
    def _vouched(self) -> list[tuple[Observation, Observation]]:
        """Each observation with the walk that stands for it: the last one at a like moment.

        One is left out if the next such walk shows that what it did not follow has changed.
        """
        vouched: list[tuple[Observation, Observation]] = []
        walks: dict[bool, Observation] = {}
        waiting: dict[bool, list[tuple[Observation, Observation]]] = {True: [], False: []}
        for o in self._warm:
            kind = o.at.is_boundary
            if o.census:
                vouched += (pair for pair in waiting[kind] if self._agree(*pair, o))
                vouched.append((o, o))
                walks[kind], waiting[kind] = o, []
            elif walk := walks.get(kind) or walks.get(not kind):
                waiting[kind].append((o, walk))
        vouched += (*waiting[True], *waiting[False])
        return sorted(vouched, key=lambda pair: pair[0].at.serial)

    def _agree(self, between: Observation, *walks: Observation) -> bool:
        before, after = (
            sum(walk.census.totals.values()) - walk.census.size_at(between.followed)
            for walk in walks
            if walk.census
        )
        return abs(after - before) < self.rules.named_floor


def _named(o: Observation, walk: Observation, device: str, doubted: Collection[Route]) -> float:
    """What the walk sized, and what the followed routes have gained since."""
    assert walk.census is not None
    size = walk.census.totals.get(device, 0)
    for route in {*doubted, *(() if o.census else o.followed)}:
        then, now = walk.census.holdings.get(route), o.followed.get(route)
        size -= then.size if then and then.device == device else 0
        size += now.size if now and now.device == device and route not in doubted else 0
    return size


def bytes_per_unit(counts: Levels, levels: Levels, *, strictly: bool = False) -> float:
    """What each thing that is counted takes of a row, if the two have lately moved in step."""
    by_serial = {at.serial: level for at, level in levels}
    pairs = [(count, by_serial[at.serial]) for at, count in counts if at.serial in by_serial]
    # From one change of the count to the next, so that what comes late is included.
    changes = [pair for n, pair in enumerate(pairs) if not n or pair[0] != pairs[n - 1][0]]
    shares = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(changes)][-RECENT:]
    if len(shares) < SUSPICION:
        return 0
    typical, lately = median_low(shares), (min if strictly else median_low)(shares[-TRUST:])
    return max(0, typical) if explains(lately, typical) else 0
