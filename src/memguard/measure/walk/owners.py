"""Telling an object's owners from its own parts that point back at it, as a tree's nodes do."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Container, Hashable
from statistics import median_high

from memguard.measure.walk.catalogue import Catalogue

_LOOKS = 3
_ALL = sys.maxsize  # for an object whose every reference is an owner's
_EDGES_PER_LOOK = 1000
_OUR_REFERENCES = 2  # the table of parts, and the argument of getrefcount


class Owners:
    """Counts owners for one walk. ``seen`` has the ids of what that walk has met."""

    def __init__(self, catalogue: Catalogue, seen: Container[int]) -> None:
        self.edges_read = 0
        self._catalogue, self._seen = catalogue, seen
        self._found: dict[Hashable, list[int]] = {}

    def count(self, obj: object, references: int, place: Hashable, *, may_look: bool) -> int:
        """A few looks serve the objects of a type with about as many references at one place."""
        found = self._found.setdefault((place, id(type(obj)), references.bit_length()), [])
        if may_look and len(found) < _LOOKS and found[:1] != [_ALL]:
            own = self._references_from_parts(obj)
            found.append(max(1, references - own) if own else _ALL)
        return min(references, median_high(found)) if found else references

    def _references_from_parts(self, whole: object) -> int:
        """Those from what nothing else leads to. A part that is not reached counts as an owner."""
        parts, links = self._explore(whole)
        inner = Counter(key for targets in links.values() for key in targets)
        references = zip(parts, map(sys.getrefcount, parts.values()), strict=True)
        foreign = [key for key, count in references if count - _OUR_REFERENCES > inner[key]]
        for key in foreign:
            if key != id(whole):
                foreign += links.pop(key, ())
        return sum(targets.count(id(whole)) for targets in links.values())

    def _explore(self, whole: object) -> tuple[dict[int, object], dict[int, list[int]]]:
        """What it leads to that is new to the walk, and for each of those what it refers to."""
        parts, links, waiting, left = {id(whole): whole}, {}, [whole], _EDGES_PER_LOOK
        for obj in waiting:
            if left <= 0:
                break
            self._catalogue.turn.share_if_over()
            referents = [part for _, part in self._catalogue.of(obj).edges(obj, left)]
            left -= len(referents)
            links[id(obj)] = list(map(id, referents))
            for part in referents:
                if id(part) not in parts and id(part) not in self._seen and self._leads_on(part):
                    parts[id(part)] = part
                    waiting.append(part)
        self.edges_read += _EDGES_PER_LOOK - left
        return parts, links

    def _leads_on(self, obj: object) -> bool:
        layout = self._catalogue.of(obj)
        return bool(layout.members or layout.container) and not layout.reader.array
