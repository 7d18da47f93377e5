"""Looking for growth that no owner walk explains: in every loaded module, and in the garbage.

A run that needs this may be nearly full, and its heap of any size. So each walk has an allowance,
and one search is several walks: each leaves out the globals that an earlier one found to be empty.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

from memguard.interpreter.introspect import is_a
from memguard.measure.counters.workers import children
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.census import start_walk
from memguard.measure.walk.garbage import Scan
from memguard.measure.walk.roots import Roots, Subject, library_roots, native_roots
from memguard.measure.walk.tracked import BYTES_PER_LISTED
from memguard.measure.walk.walker import Walk
from memguard.records.observations import Census
from memguard.records.units import KIB, MIB
from memguard.runtimes.base import Edge

_MOST_BYTES = 80 * MIB
_LEAST_BYTES = 24 * MIB  # the modules' globals alone take half of this
_SHARE_OF_ROOM = 1 / 4
_LONGEST_PAUSE = 2.0  # seconds

# The allowance, in objects walked. Scanning one takes a third of the time and of the memory.
_OBJECTS = 120_000
_SCANNED_PER_WALKED = 2.5
_LEAST_SCANNED = 1 / 8  # of the allowance
_PROGRAMS_SHARE = 1 / 2
_PROGRAM_SAMPLE = 50_000  # a few entries of the program's own containers may hold it all
_LIBRARY_SAMPLE = 64
_ROOTS_AT_A_TIME = 16
_OBJECTS_AT_A_TIME = 20_000
_WORTH_ANOTHER_LOOK = 8 * KIB  # what has leaked by the time of a search is larger
_HOLDINGS = 4000

_BYTES_PER_COPIED = 56  # touching an object copies its page, if a forked worker shares it


class _Allowance(NamedTuple):
    objects: int
    can_list: bool  # the collector's old generation

    @classmethod
    def within(cls, room: int | None) -> _Allowance | None:
        spare = sys.maxsize if room is None else int(room * _SHARE_OF_ROOM)
        if spare < _LEAST_BYTES:
            return None
        blocks, size = sys.getallocatedblocks(), min(spare, _MOST_BYTES)
        copied = blocks * _BYTES_PER_COPIED if children() else 0
        can_list = blocks * BYTES_PER_LISTED <= min(size, spare - copied)
        return cls(_OBJECTS * size // _MOST_BYTES, can_list)


def can_list_old_objects(room: int | None) -> bool:
    """Whether there is room for a list of all that the collector tracks."""
    allowance = _Allowance.within(room)
    return allowance is not None and allowance.can_list


class HeapSearch:
    """The walks for one suspicion. It remembers names, and never objects."""

    def __init__(self) -> None:
        self._empty_roots: set[str] = set()
        self._objects_to_walk = _OBJECTS

    def walk(
        self, subject: Subject, thread: int, room: int | None = None, *, libraries: bool = True
    ) -> Census | None:
        """The next walk, or None if ``room`` is too small for any.

        Without ``libraries``, the whole allowance goes to the garbage.
        """
        if (allowance := _Allowance.within(room)) is None:
            return None
        with Catalogue(library_classes=True).reading("heap walk", _LONGEST_PAUSE) as catalogue:
            # In a call of its own, so that its many objects are gone before the turn ends.
            return self._walk(subject, thread, catalogue, *allowance, libraries)

    def _walk(
        self,
        subject: Subject,
        thread: int,
        catalogue: Catalogue,
        objects: int,
        can_list: bool,
        libraries: bool,
    ) -> Census:
        for_walk = _OBJECTS // 8 + self._objects_to_walk if libraries else 0
        for_scan = max(objects * _LEAST_SCANNED, objects - for_walk)
        most = int(for_scan * _SCANNED_PER_WALKED)
        scan = Scan(catalogue, young_only=not can_list, most=most, ownerless=True)
        gaps = [] if scan.is_whole else [f"only the newest {scan.objects:,} objects for garbage"]

        roots = Roots(subject, thread, catalogue)
        walk = start_walk(roots, catalogue)
        of_libraries = library_roots() if libraries else []
        # A bound method can lead from the program's one figure to the class that keeps them all.
        walk.reserve(root for root in of_libraries if is_a(root[1], type))
        is_whole = True
        for tier in roots.tiers:
            left = int(objects * _PROGRAMS_SHARE) - walk.objects
            sample = _PROGRAM_SAMPLE if libraries else _LIBRARY_SAMPLE
            is_whole &= walk.run(tier, max(left, objects // 20), min(sample, objects // 3))
        if walk.has_sampled or not is_whole:
            gaps.append("a sample of your objects")
        unread = 0
        if libraries:
            of_libraries = walk.reserve_unread(of_libraries)
            most = objects - int(scan.objects / _SCANNED_PER_WALKED)
            unread = self._walk_libraries(walk, of_libraries, most)
            walk.run(native_roots(scan.ownerless.callbacks), objects // 20)
        if unread:
            gaps.append(f"all but {unread:,} of the libraries' globals")
        kept, totals = walk.fold(_HOLDINGS)
        return Census(
            holdings={holding.route: holding for holding in kept},
            totals=dict(totals),
            objects=walk.objects + scan.objects,
            garbage=scan.garbage(walk.counted),
            orphans=scan.ownerless.orphans(walk.counted),
            skipped=tuple(sorted(catalogue.turn.skipped)),
            gaps=tuple(gaps),
            has_libraries=libraries and not unread,
        )

    def _walk_libraries(self, walk: Walk, roots: list[Edge], most: int) -> int:
        """Returns the number of globals that it did not get to."""
        roots = [root for root in roots if root[0] not in self._empty_roots]
        self._objects_to_walk = walk.objects
        for start in range(0, len(roots), _ROOTS_AT_A_TIME):
            lot, before = roots[start : start + _ROOTS_AT_A_TIME], walk.objects
            is_whole = walk.objects < most and walk.run(lot, _OBJECTS_AT_A_TIME, _LIBRARY_SAMPLE)
            if before >= most:
                self._objects_to_walk = _OBJECTS
                return len(roots) - start
            names = [name for name, _ in lot] if is_whole else []
            empty, their_objects = walk.forget_small(names, _WORTH_ANOTHER_LOOK)
            self._empty_roots.update(empty)
            self._objects_to_walk += walk.objects - before - their_objects
        return 0
