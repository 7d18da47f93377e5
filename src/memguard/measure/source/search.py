"""Choosing, among the statements that could store into a holder, the one that does."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from memguard.measure.source.holder import Match, Sought
from memguard.measure.source.liveness import Liveness, Running
from memguard.measure.source.names import Scope, last_name
from memguard.measure.source.phases import PhaseMatch
from memguard.measure.source.program import File, Program
from memguard.measure.source.writes import Force, is_constructor, line_of
from memguard.records import Phase


@dataclass(frozen=True)
class Store:
    """A statement that may store into a holder."""

    file: File
    scope: Scope
    line: int
    force: Force
    match: Match
    fit: PhaseMatch

    @property
    def location(self) -> str:
        return f"{self.file.path}:{self.line}"

    @property
    def function(self) -> str | None:
        return self.scope.name

    @property
    def is_convincing(self) -> bool:
        return self.force > Force.SETS_UP and self.match > Match.DOUBTFUL

    @property
    def is_certain(self) -> bool:
        return (
            self.force >= Force.FEEDS
            and self.match is Match.CERTAIN
            and self.fit > PhaseMatch.WRONG
        )

    @property
    def rank(self) -> tuple[int, ...]:
        return (
            self.force > Force.SETS_UP,
            self.match > Match.DOUBTFUL,
            self.force > Force.USES,
            self.fit > PhaseMatch.WRONG,
            self.force,
            self.fit,
            self.match,
            -self.file.order,
        )


def find_store(
    program: Program,
    holder: Sought,
    *,
    phase: Phase | None = None,
    calls: Sequence[str] = (),
    running: Running | None = None,
) -> Store | None:
    """The statement that stores into a holder, or ``None`` where that would be a guess.

    Where the user's code never stores into the deepest of the holder's names, the answer is the
    line that feeds its parent.

    Args:
        phase: The phase in which the holder grew.
        calls: Functions that store into a library's registry, to look for instead of the names.
        running: What the live program shows, which rules out statements that do not run.
    """
    names, owners = holder.names, holder.owners
    liveness = Liveness(program, running) if running else None
    if calls:
        return _choose(_live(_registrations(program, holder, calls, phase), liveness), owners)
    on_the_stack = running.functions if running else ()
    levels = [
        (n, _live(_stores(program, holder, n, phase, on_the_stack), liveness))
        for n in reversed(range(len(names)))
    ]
    if not owners:
        # With no class to go by, an attribute of the same name may belong to anything.
        for _, candidates in levels:
            if certain := [candidate for candidate in candidates if candidate.is_certain]:
                return _choose(certain, owners)
    last_resort: list[Store] = []
    for level, candidates in levels:
        if any(candidate.is_convincing for candidate in candidates):
            return _choose(candidates, owners)
        is_deepest = level == len(names) - 1
        last_resort = last_resort or [
            c for c in candidates if is_deepest or c.force > Force.SETS_UP
        ]
    return _choose(last_resort, owners)


def _live(candidates: Iterable[Store], liveness: Liveness | None) -> list[Store]:
    """Those that may be running. One that only sounds like a store must be seen to be called."""
    if liveness is None:
        return list(candidates)
    alive = [c for c in candidates if not liveness.is_dead(c.file, c.scope, c.line)]
    called = [c for c in alive if not liveness.is_doubtful(c.file, c.scope)]
    if any(c.force >= Force.FEEDS for c in called):
        return called
    return [c for c in alive if c in called or c.force > Force.FEEDS]


def _stores(
    program: Program, holder: Sought, level: int, phase: Phase | None, on_the_stack: Collection[str]
) -> Iterator[Store]:
    for file, write in program.writes_through(holder.names[level], lambda file: file.writes):
        if write.builds and write.scope.name not in on_the_stack:
            continue
        if match := holder.match(write, level, file.names):
            fit = file.phases.fit(write.scope, write.line, phase)
            # What fills a holder once, before the loop, is not what makes it grow.
            is_setup = not write.target.is_cache and file.phases.runs_once(write.scope, write.line)
            force = min(write.force, Force.USES) if is_setup else write.force
            yield Store(file, write.scope, write.line, force, match, fit)


def _registrations(
    program: Program, holder: Sought, calls: Sequence[str], phase: Phase | None
) -> Iterator[Store]:
    names, owners = holder.names, holder.owners
    for file in program.mentioning(*calls):
        for node, scope in file.names.nodes:
            uses = [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", ())
            for use in uses:
                if last_name(use) not in calls:
                    continue
                runs_once = file.phases.runs_once(scope, use.lineno) or is_constructor(scope)
                receivers = file.names.resolve(getattr(use, "func", use), scope)
                is_named = any(step.name in names for each in receivers for step in each.steps)
                if any(w.line == use.lineno and w.target.variable in names for w in file.writes):
                    is_named, runs_once = True, False  # this is the call that made the holder
                yield Store(
                    file,
                    scope,
                    line_of(use),
                    Force.FEEDS if runs_once else Force.ADDS,
                    Match.CERTAIN if is_named or scope.cls in owners else Match.PLAUSIBLE,
                    file.phases.fit(scope, use.lineno, phase),
                )


def _choose(candidates: list[Store], owners: Sequence[str]) -> Store | None:
    if not candidates:
        return None
    best = max(candidate.rank for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.rank == best]
    tied = [c for c in tied if not any(_overrides(other.scope, c.scope, owners) for other in tied)]
    first = min(tied, key=lambda candidate: candidate.line)
    if any(other.scope is not first.scope and other.line != first.line for other in tied):
        return None
    return first


def _overrides(method: Scope, other: Scope, owners: Sequence[str]) -> bool:
    if method.name != other.name or method.cls not in owners or other.cls not in owners:
        return False
    return owners.index(method.cls) < owners.index(other.cls)
