"""Whether an expression in the source names the holder that was measured."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum

from memguard.measure.source.names import ANY, Names, Step, last_name
from memguard.measure.source.writes import Force, Write


class Match(IntEnum):
    NONE = 0
    DOUBTFUL = 1  # the same word, used in another way
    PLAUSIBLE = 2  # the same attribute of an object whose class the source does not show
    CERTAIN = 3


@dataclass(frozen=True)
class Sought:
    names: Sequence[str]  # its variables, attributes and string keys, from the root down
    owners: Sequence[str] = ()  # the nearest user-defined object's class, then that one's bases
    scope: str | None = None  # the function whose local or closure variable ``names[0]`` is
    keys: Collection[str] = ()  # those of the names that are dict keys
    classes: Sequence[str] = ()  # its own, whose methods know it as ``self``

    def match(self, write: Write, level: int, source: Names) -> Match:
        """How surely a write goes to ``names[level]``, or to the holder's part of it."""
        target = write.target
        path = [Step(target.variable), *target.steps]
        matches = [
            self._match_member(write, path[: at + 1], level, source)
            if at
            else self._match_variable(write, level)
            for at, step in enumerate(path)
            if step.name == self.names[level] and self._leads_on(path[at + 1 :], level, write)
        ]
        return max(matches, default=Match.NONE)

    def _leads_on(self, below: list[Step], level: int, write: Write) -> bool:
        """Whether the steps below the name stay on the holder's path."""
        named = [step.name for step in below if step.name != ANY]
        rest = self.names[level + 1 :]
        # ``rows.sort(key=...)`` parses as a call of something below ``rows`` too.
        if (
            write.force in (Force.FEEDS, Force.USES)
            and len(named) > len(rest)
            and not below[-1].is_key
        ):
            return False
        skips_a_key = len(named) < len(below) and bool(named) and named[0] in rest
        return skips_a_key or all(a == b for a, b in zip(named, rest, strict=False))

    def _match_variable(self, write: Write, level: int) -> Match:
        target = write.target
        if target.is_cache:
            return Match.CERTAIN
        if level:
            return Match.NONE
        if self.scope:
            # A closure variable belongs both to the function that binds it and to its users.
            is_local = target.home.node and self.scope in (target.home.name, write.scope.name)
            return Match.CERTAIN if is_local else Match.NONE
        is_attribute = bool(self.owners) and len(self.names) == 1
        if target.home.node is None:
            return Match.DOUBTFUL if is_attribute else Match.CERTAIN
        return Match.NONE if is_attribute or target.is_alias else Match.DOUBTFUL

    def _match_member(self, write: Write, path: list[Step], level: int, source: Names) -> Match:
        target = write.target
        if not level and self.scope:
            return Match.NONE
        above = [step.name for step in path[:-1] if step.name != ANY]
        if level and above[-1] == self.names[level - 1]:
            parent = self.match(write, level - 1, source)
            # Two attribute names in a row are no coincidence, whichever class they are read in.
            return (
                max(parent, Match.PLAUSIBLE) if len(above) > 1 and not path[-1].is_key else parent
            )
        if self.names[level] in self.keys:
            return Match.NONE  # ``model.net`` is not ``state["net"]``
        if target.cls and len(path) == 2:
            return self._match_own_attribute(target.cls, level, source)
        if target.is_alias or path[-1].is_key or (level and len(above) > 1):
            return Match.NONE
        if len(path) == 2 and self.owners and target.variable in source.classes:
            return Match.CERTAIN if target.variable in self.owners else Match.NONE
        return Match.PLAUSIBLE

    def _match_own_attribute(self, cls: str, level: int, source: Names) -> Match:
        name = self.names[level]
        if (
            level
            and self.names[level - 1] != name
            and source.attribute_values(cls, self.names[level - 1])
        ):
            return Match.NONE  # the class holds the holder's parent, so it is not that parent
        if not self.owners:
            return Match.DOUBTFUL
        if cls in self.owners:
            return Match.CERTAIN
        # Above the owner, the class that counts is the one that makes or is given the owner.
        values = source.attribute_values(cls, name) if level < len(self.names) - 1 else []
        if any(last_name(part) in self.owners for value in values for part in ast.walk(value)):
            return Match.CERTAIN
        return Match.DOUBTFUL if any(isinstance(v, ast.Name) for v in values) else Match.NONE
