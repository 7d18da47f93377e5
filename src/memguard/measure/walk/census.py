"""Taking a census: one walk from the roots to a frozen record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.garbage import Scan
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.model_parts import model_parts
from memguard.measure.walk.roots import Roots, Subject
from memguard.measure.walk.walker import Walk
from memguard.records import Breakdown
from memguard.records.observations import Census, Holding
from memguard.records.paths import Route

_OBJECTS = 30_000  # for each tier of roots
_HOLDINGS = 600


def take_census(
    subject: Subject,
    thread: int,
    *,
    garbage: bool = False,
    young_only: bool = True,
    earlier_models: Iterable[int] = (),
    previous: Census | None = None,
    model: int = 0,
) -> Census:
    """Walk from the program's own roots.

    ``garbage`` also looks for it among the newest objects, and without ``young_only`` among those
    that a collection has let live. ``earlier_models`` are ids. Holdings equal to those in
    ``previous`` share their memory. ``model`` numbers the one in training.
    """

    def take(catalogue: Catalogue) -> Census:
        # The scan goes first: the walk's own objects would only add to its work.
        scan = Scan(catalogue, young_only=young_only) if garbage else None
        walk = _walk_owners(subject, thread, catalogue)
        census = census_of(walk, previous.holdings if previous else {})
        parts = {}
        if previous and previous.model == model:
            now, before = _parameters(census.breakdown), _parameters(previous.breakdown)
            parts = dict(previous.model_parts)
            if now > before or (now != before and parts):
                parts = model_parts(subject.model, walk.live, catalogue)
        return replace(
            census,
            garbage=scan.garbage(walk.counted) if scan else None,
            stranded=sum(model not in walk.seen for model in earlier_models),
            skipped=tuple(sorted(catalogue.turn.skipped)),
            model=model,
            model_parts=parts,
        )

    with Catalogue().reading("walk and scan" if garbage else "walk") as catalogue:
        # In a call of its own, so that its many objects are gone before the turn ends.
        return take(catalogue)


def census_of(walk: Walk, known: Mapping[Route, Holding]) -> Census:
    """Ends the walk. Holdings that equal ``known`` ones share their memory."""
    kept, totals = walk.fold(_HOLDINGS)
    return Census(
        holdings={h.route: known[h.route] if known.get(h.route) == h else h for h in kept},
        totals=dict(totals),
        breakdown=_breakdown(walk),
        objects=walk.objects,
        unwritten=sum(holding.unwritten for holding in kept if len(holding.route) == 1),
        state_dicts=walk.state_dicts,
    )


def _walk_owners(subject: Subject, thread: int, catalogue: Catalogue) -> Walk:
    roots = Roots(subject, thread, catalogue)
    walk = start_walk(roots, catalogue)
    for tier in roots.tiers:
        walk.run(tier, _OBJECTS)
    return walk


def _parameters(breakdown: Mapping[str, Breakdown]) -> int:
    return sum(parts.parameters for parts in breakdown.values())


def start_walk(roots: Roots, catalogue: Catalogue) -> Walk:
    live = LiveState(roots.subject, catalogue)
    if not roots.subject.optimizers:
        live.credit_optimizers_among(obj for tier in roots.tiers for _, obj in tier)
    walk = Walk(catalogue, live)
    walk.reserve(roots.reserved)
    walk.feeders = roots.feeders
    # A stored traceback leads to running frames, whose variables are roots of their own.
    walk.seen.update((id(frame), frame) for frame in roots.frames)
    return walk


def _breakdown(walk: Walk) -> dict[str, Breakdown]:
    parts = {device: {"other_tensors": size} for device, size in walk.tensor_sizes.items()}
    for (device, role), size in walk.live.sizes.items():
        parts.setdefault(device, {})[role.value] = size
    return {device: Breakdown(**sizes) for device, sizes in parts.items()}
