"""What keeps a holder from growing without end, as far as its source shows."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from memguard.measure.source.holder import Holder, Match
from memguard.measure.source.names import ANY, last_name
from memguard.measure.source.program import File, Program
from memguard.measure.source.search import Store
from memguard.measure.source.uses import Act, Use, period_of
from memguard.measure.source.writes import Force
from memguard.observations import Release, Restraint, Usage
from memguard.records import Phase

# The program's, by name. None is a setting that is switched off.
Numbers = Mapping[str, float | None]

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Container:
    """What the live holder adds to its source."""

    numbers: Numbers
    is_list: bool = False


def find_usage(program: Program, holder: Holder, store: Store | None, live: Container) -> Usage:
    uses = list(_uses(program, holder, store))
    own = [(file, use) for file, use, is_own in uses if is_own]
    removals = [(file, use) for file, use, _ in uses if use.act is Act.REMOVES]
    caps = list(_caps(own, removals, store, live))
    restraints = [restraint for restraint in caps if restraint is not None]
    # Of several caps the largest is the one to outgrow, and an unknown one may be that.
    restraints = sorted(restraints, key=lambda cap: -(cap.entries or math.inf))[:1]
    restraints += [Restraint(Release.INDEXES, _place(f, u)) for f, u in own if u.act is Act.INDEXES]
    guarded = [(f, u.block) for f, u in own if u.act is Act.MEASURES and u.block]
    for file, use in removals:
        is_guarded = any(f is file and _within(use.line, block) for f, block in guarded)
        if not is_guarded and (clearing := _clearing(file, use, store, live.numbers)):
            restraints.append(clearing)
    if store and store.force in (Force.REBINDS, Force.SETS_UP):
        is_read = any(
            u.act is Act.READS and u.scope is store.scope and u.line <= store.line for _, u in own
        )
        restraints += [] if is_read else [Restraint(Release.REPLACES, store.location)]
    return Usage(
        store.location if store else None,
        store.function if store else None,
        tuple(restraints),
        is_drawn_from=any(use.act is Act.DRAWS for _, use in own),
    )


def _uses(
    program: Program, holder: Holder, store: Store | None
) -> Iterator[tuple[File, Use, bool]]:
    """Those of the holder and, marked False, those of what holds it."""
    for level, name in enumerate(holder.names):
        for file, use in program.writes_through(name, lambda file: file.uses):
            named = [use.target.variable, *(s.name for s in use.target.steps if s.name != ANY)]
            is_near = store is not None and use.scope is store.scope
            least = Match.DOUBTFUL if is_near else Match.PLAUSIBLE
            if named[-1] == name and holder.match(use, level, file.names) >= least:
                yield file, use, level == len(holder.names) - 1


def _caps(
    uses: list[tuple[File, Use]],
    removals: list[tuple[File, Use]],
    store: Store | None,
    live: Container,
) -> Iterator[Restraint | None]:
    has_number = any(use.act in (Act.KEEPS, Act.MEASURES) for _, use in uses)
    for file, use in uses:
        if file.phases.runs_once(use.scope, use.line) or _runs_after_the_fit(file, use):
            continue
        if use.act is Act.KEEPS or (
            use.act is Act.MEASURES and _limits(file, use, removals, store)
        ):
            most = _evaluate(use.amount, live.numbers)
            if most is not None and (math.isnan(most) or 0 < most < math.inf):
                entries = None if math.isnan(most) else int(most)
                yield Restraint(Release.CAPS, _place(file, use), entries)
        elif use.act is Act.OVERWRITES and live.is_list and not has_number:
            yield Restraint(Release.CAPS, _place(file, use))


def _limits(file: File, use: Use, removals: list[tuple[File, Use]], store: Store | None) -> bool:
    """Whether a comparison of the length decides on the store or on a removal."""
    assert use.block is not None
    called = {last_name(node) for node in ast.walk(use.block) if isinstance(node, ast.Call)}
    if any(
        (f is file and _within(r.line, use.block)) or r.scope.name in called for f, r in removals
    ):
        return True
    if store is None:
        return False
    if store.scope is not use.scope:
        return store.function in called
    exits = isinstance(use.block.body[-1], ast.Return | ast.Continue | ast.Break)
    return _within(store.line, use.block) or (exits and use.line < store.line)


def _clearing(file: File, use: Use, store: Store | None, numbers: Numbers) -> Restraint | None:
    """None for a removal that cannot end this growth: it runs once, or beside every store."""
    tests = [b.test for b in file.phases.blocks_around(use.line) if isinstance(b, ast.If)]
    loop = file.phases.innermost_loop(use.line)
    is_variable = not use.target.steps and use.target.home is use.scope
    if (is_variable and loop is None) or _runs_after_the_fit(file, use):
        return None
    for period, in_epochs in filter(None, map(period_of, tests)):
        every = _evaluate(period, numbers)
        if every is not None and 0 < every < math.inf:
            phase = Phase.EPOCH_END if in_epochs else None
            return Restraint(Release.CLEARS, _place(file, use), phase=phase, every=int(every))
    if store and store.scope is use.scope and loop is file.phases.innermost_loop(store.line):
        return None
    return Restraint(Release.CLEARS, _place(file, use), phase=file.phases.own_phase(use.scope))


def _runs_after_the_fit(file: File, use: Use) -> bool:
    return file.phases.own_phase(use.scope) is Phase.BETWEEN_FITS and use.act is Act.REMOVES


def _evaluate(node: ast.expr | None, numbers: Numbers) -> float | None:
    """NaN if it cannot be worked out, and None for a setting that is None."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return float(node.value)  # type: ignore[arg-type]
    if isinstance(node, ast.Name | ast.Attribute):
        return numbers.get(last_name(node), math.nan)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return numbers.get(str(node.slice.value), math.nan)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left, right = _evaluate(node.left, numbers), _evaluate(node.right, numbers)
        return float(_OPERATORS[type(node.op)](left, right)) if left and right else math.nan
    return math.nan


def _within(line: int, block: ast.stmt) -> bool:
    return block.lineno <= line <= (block.end_lineno or 0)


def _place(file: File, use: Use) -> str:
    return f"{file.path}:{use.line}"
