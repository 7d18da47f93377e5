"""Taking a census: one walk from the roots to a frozen record."""

from __future__ import annotations

from collections.abc import Iterable

from memguard.measure.catalogue import Catalogue
from memguard.measure.garbage import Scan
from memguard.measure.live import LiveState
from memguard.measure.roots import Roots, Subject, library_roots, native_roots
from memguard.measure.walk import SAMPLE, Walk
from memguard.observations import Census
from memguard.records import Breakdown

_OWNER_OBJECTS = 30_000  # for each tier of roots
_HEAP_OBJECTS = 1_000_000
_HEAP_SAMPLE = 50_000  # in the program's own containers, where a few entries may hold it all
_OWNER_HOLDINGS = 600
_HEAP_HOLDINGS = 4000


def take_census(
    subject: Subject,
    thread: int,
    *,
    whole_heap: bool = False,
    garbage: bool = False,
    earlier_models: Iterable[int] = (),
    previous: Census | None = None,
) -> Census:
    """Walk from the program's own roots or, with ``whole_heap``, from every loaded module too.

    ``garbage`` also looks for recent garbage; a heap walk always looks for all of it.
    ``earlier_models`` are ids. Holdings equal to those in ``previous`` share their memory.
    """
    with Catalogue(library_classes=whole_heap).reading() as catalogue:
        # In a call of its own, so that its many objects are gone before the collector may run.
        return _take(subject, thread, catalogue, whole_heap, garbage, earlier_models, previous)


def _take(
    subject: Subject,
    thread: int,
    catalogue: Catalogue,
    whole_heap: bool,
    garbage: bool,
    earlier_models: Iterable[int],
    previous: Census | None,
) -> Census:
    # The scan goes first: the walk's own objects would only add to its work.
    scan = Scan(catalogue, young_only=not whole_heap) if garbage or whole_heap else None
    roots = Roots(subject, thread, catalogue)
    live = LiveState(subject, catalogue)
    walk = Walk(catalogue, live, _HEAP_OBJECTS if whole_heap else _OWNER_OBJECTS)
    walk.reserve(roots.reserved)
    # A stored traceback leads to running frames, whose variables are roots of their own.
    walk.seen.update((id(frame), frame) for frame in roots.frames)
    for tier in roots.tiers:
        walk.run(tier, _HEAP_SAMPLE if whole_heap else SAMPLE)
    if scan and whole_heap:
        walk.run(library_roots())
        walk.run(native_roots(scan.callbacks))
    kept, totals = walk.fold(_HEAP_HOLDINGS if whole_heap else _OWNER_HOLDINGS)
    known = previous.holdings if previous else {}
    kept = [known[h.route] if known.get(h.route) == h else h for h in kept]
    return Census(
        holdings={holding.route: holding for holding in kept},
        totals=dict(totals),
        breakdown=_breakdown(live, walk),
        objects=walk.objects,
        garbage=scan.garbage(walk.counted) if scan else None,
        orphans=scan.orphans(walk.counted) if scan and whole_heap else None,
        stranded=sum(model not in walk.seen for model in earlier_models),
        state_dicts=walk.state_dicts,
    )


def _breakdown(live: LiveState, walk: Walk) -> dict[str, Breakdown]:
    parts = {device: {"other_tensors": size} for device, size in walk.tensor_sizes.items()}
    for (device, role), size in live.sizes.items():
        parts.setdefault(device, {})[role.value] = size
    return {device: Breakdown(**sizes) for device, sizes in parts.items()}
