"""What keeps a holder from growing without end, as far as its source shows."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from memguard.measure.source.holder import Match, Sought
from memguard.measure.source.liveness import Liveness, Running
from memguard.measure.source.names import ANY, last_name, spans
from memguard.measure.source.program import File, Program
from memguard.measure.source.search import Store
from memguard.measure.source.uses import Act, Use, period_of
from memguard.measure.source.writes import Force
from memguard.records import Phase
from memguard.records.observations import Release, Restraint, Usage

# The program's, by name. None is a setting that is switched off.
Numbers = Mapping[str, float | None]

_REMOVALS = (Act.REMOVES, Act.EVICTS)
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class LiveFacts:
    """What the live holder adds to its source."""

    numbers: Numbers
    is_list: bool = False


def find_usage(
    program: Program,
    holder: Sought,
    store: Store | None,
    live: LiveFacts,
    running: Running | None = None,
) -> Usage:
    """Its restraints come in the order in which to believe them: those with a number first."""
    uses = list(_uses(program, holder, store))
    if running:
        liveness = Liveness(program, running)
        uses = [each for each in uses if _may_run(liveness, *each[:2])]
    own = [(file, use) for file, use, is_own in uses if is_own]
    removals = [(file, use) for file, use, _ in uses if use.act in _REMOVALS]
    restraints = [cap for cap in _caps(own, removals, store, live) if cap]
    restraints += [Restraint(Release.INDEXES, _place(f, u)) for f, u in own if u.act is Act.INDEXES]
    guarded = [(f, u.block) for f, u in own if u.act is Act.MEASURES and u.block]
    for file, use in removals:
        is_guarded = any(f is file and spans(block, use.line) for f, block in guarded)
        is_partial = use.act is Act.EVICTS and (file, use) in own
        if not is_guarded and (found := _by_removal(file, use, store, live.numbers, is_partial)):
            restraints.append(found)
    # Of several caps the largest is the one to outgrow.
    restraints.sort(key=lambda each: (-(each.entries or 0), each.release is Release.EVICTS))
    if store and store.force in (Force.REBINDS, Force.SETS_UP):
        is_read = any(
            u.act is Act.READS and u.scope is store.scope and u.line <= store.line for _, u in own
        )
        restraints += [] if is_read else [Restraint(Release.REPLACES, store.location)]
    elif store is None:  # all that is ever assigned is fresh, such as zeros of some size
        blanks = [(f, u) for f, u in own if u.act is Act.REMOVES]
        restraints += [Restraint(Release.REPLACES, _place(*each)) for each in blanks[:1]]
    return Usage(
        store.location if store else None,
        store.function if store else None,
        tuple(restraints),
        is_selection=any(use.act is Act.SELECTS for _, use in own),
        is_drawn_from=any(use.act is Act.DRAWS for _, use in own),
    )


def _may_run(liveness: Liveness, file: File, use: Use) -> bool:
    """Only what would excuse growth has to show that it does."""
    if use.act not in (*_REMOVALS, Act.KEEPS, Act.OVERWRITES):
        return True
    is_uncalled = use.act is Act.EVICTS and liveness.is_doubtful(file, use.scope)
    return not (is_uncalled or liveness.is_dead(file, use.scope, use.line))


def _uses(
    program: Program, holder: Sought, store: Store | None
) -> Iterator[tuple[File, Use, bool]]:
    """Those of the holder and, marked False, those of what holds it."""
    for level, name in enumerate(holder.names):
        for file, use in program.writes_through(name, lambda file: file.uses):
            named = [use.target.variable, *(s.name for s in use.target.steps if s.name != ANY)]
            is_near = store is not None and use.scope is store.scope
            least = Match.DOUBTFUL if is_near else Match.PLAUSIBLE
            if named[-1] == name and holder.match(use, level, file.names) >= least:
                yield file, use, level == len(holder.names) - 1
    for cls in holder.classes:
        for file in program.mentioning(f"class {cls}"):
            of_self = (u for u in file.uses if u.target.cls == cls and not u.target.steps)
            yield from ((file, use, True) for use in of_self)


def _caps(
    uses: list[tuple[File, Use]],
    removals: list[tuple[File, Use]],
    store: Store | None,
    live: LiveFacts,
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
    if any((f is file and spans(use.block, r.line)) or r.scope.name in called for f, r in removals):
        return True
    if store is None:
        return False
    if store.scope is not use.scope:
        return store.function in called
    exits = isinstance(use.block.body[-1], ast.Return | ast.Continue | ast.Break)
    return spans(use.block, store.line) or (exits and use.line < store.line)


def _by_removal(
    file: File, use: Use, store: Store | None, numbers: Numbers, is_partial: bool
) -> Restraint | None:
    """None for one that cannot end this growth: it runs once, or clears beside every store."""
    tests = [b.test for b in file.phases.blocks_around(use.line) if isinstance(b, ast.If)]
    loop = file.phases.innermost_loop(use.line)
    is_variable = not use.target.steps and use.target.home is use.scope
    if (is_variable and loop is None) or _runs_after_the_fit(file, use):
        return None
    for period in filter(None, map(period_of, tests)):
        every = _evaluate(period.right, numbers)
        if every is not None and 0 < every < math.inf and not is_partial:
            return _periodic(file, use, store, period.left, int(every))
    is_beside = (
        store and store.scope is use.scope and loop is file.phases.innermost_loop(store.line)
    )
    if is_partial or is_beside:  # no moment can be read from it, and no number
        return Restraint(Release.EVICTS, _place(file, use)) if is_partial or tests else None
    return Restraint(Release.CLEARS, _place(file, use), phase=file.phases.own_phase(use.scope))


def _periodic(file: File, use: Use, store: Store | None, count: ast.expr, every: int) -> Restraint:
    """What is counted is told by its name, or else by the loop that binds it."""
    clearing, words = Restraint(Release.CLEARS, _place(file, use), every=every), _names_in(count)
    if "epoch" in ast.unparse(count).lower():
        return replace(clearing, phase=Phase.EPOCH_END)
    around = file.phases.blocks_around(use.line)
    own = next((b for b in around if isinstance(b, ast.For) and words <= _names_in(b.target)), None)
    storing = store and store.file is file and file.phases.innermost_loop(store.line)
    if own and storing and storing not in around and spans(own, storing.lineno):
        return Restraint(Release.EVICTS, clearing.location)  # a round may be a step or an epoch
    starts_anew = words == {"batch_idx"} or (own and _is_numbered_afresh(own.iter))
    return replace(clearing, phase=Phase.TRAIN) if starts_anew else clearing


def _is_numbered_afresh(items: ast.expr) -> bool:
    """``enumerate``, unless it starts from a variable."""
    if not (isinstance(items, ast.Call) and last_name(items) == "enumerate"):
        return False
    return not any(map(_names_in, (*items.args[1:], *items.keywords)))


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _runs_after_the_fit(file: File, use: Use) -> bool:
    return file.phases.own_phase(use.scope) is Phase.BETWEEN_FITS and use.act in _REMOVALS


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


def _place(file: File, use: Use) -> str:
    return f"{file.path}:{use.line}"
