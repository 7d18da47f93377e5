"""The statements of one file that let go of a container's entries, limit them or draw from them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from memguard.measure.source.names import Names, Scope, assignments, last_name
from memguard.measure.source.writes import (
    Force,
    Write,
    is_blank,
    is_constructor,
    is_trim,
    line_of,
    rebound,
)

_CLEARING_METHODS = frozenset(("clear", "reset", "cache_clear", "truncate"))
_EVICTING_METHODS = frozenset(("pop", "popleft", "popitem", "remove", "discard", "get_nowait"))
_ADDING_METHODS = frozenset(("append", "appendleft", "add", "extend", "insert", "update"))
_EVICTING_FUNCTIONS = frozenset(("heappop", "heappushpop", "heapreplace"))
_DRAWING_FUNCTIONS = frozenset(
    "choice choices sample shuffle DataLoader TensorDataset ConcatDataset".split()  # noqa: SIM905
)
_TAKING = frozenset(("pop", "popleft", "popitem", "get_nowait", "heappop"))


class Act(Enum):
    REMOVES = auto()  # all of its entries
    EVICTS = auto()  # some of them
    SELECTS = auto()  # stores what it has picked from another container
    KEEPS = auto()  # only ``amount`` entries: a slice, or an index modulo that
    OVERWRITES = auto()  # an entry, at an index that is computed
    MEASURES = auto()  # compares its length with ``amount``, to decide on ``block``
    INDEXES = auto()  # stores under the index that ``__getitem__`` was given
    DRAWS = auto()
    READS = auto()


@dataclass(frozen=True)
class Use(Write):
    act: Act = Act.READS
    amount: ast.expr | None = None
    block: ast.If | ast.While | None = None


def find_uses(names: Names) -> Iterator[Use]:
    discarded = {id(node.value) for node, _ in names.nodes if isinstance(node, ast.Expr)}
    for node, scope in names.nodes:
        for subject, act, amount in _acts(node, scope, names, id(node) in discarded):
            block = node if isinstance(node, ast.If | ast.While) else None
            targets = names.resolve(subject, scope)
            is_rebound = isinstance(getattr(subject, "ctx", None), ast.Store)
            for target in rebound(targets) if is_rebound else targets:
                line = line_of(subject)
                yield Use(target, Force.ADDS, line, scope, is_rebound, act, amount, block)


_Found = Iterator[tuple[ast.expr, Act, ast.expr | None]]


def _acts(node: ast.AST, scope: Scope, names: Names, is_discarded: bool) -> _Found:
    if isinstance(node, ast.Call):
        yield from _call_acts(node, is_discarded)
        holder = getattr(node.func, "value", None) if last_name(node) in _ADDING_METHODS else None
        if holder and node.args and _is_selection(holder, node.args[-1], scope, names):
            yield holder, Act.SELECTS, None
    elif isinstance(node, ast.Delete):
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                kept = _kept_by_deleting(target.slice)
                is_all = ast.unparse(target.slice) == ":"
                yield target.value, Act.KEEPS if kept else _removal(is_all), kept
    elif isinstance(node, ast.If | ast.While):
        for part in ast.walk(node.test):
            if isinstance(part, ast.Compare) and len(part.comparators) == 1:
                sides = part.left, part.comparators[0]
                for one, other in (sides, sides[::-1]):
                    if subject := _measured(one):
                        yield subject, Act.MEASURES, other
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        if not isinstance(node.slice, ast.Constant | ast.Slice | ast.UnaryOp):
            yield node.value, Act.DRAWS, None
    elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node, Act.READS, None
    elif not is_constructor(scope):
        for place, value in assignments(node):
            yield from _assignment_acts(place, value, scope, names)


def _call_acts(call: ast.Call, is_discarded: bool) -> _Found:
    name = last_name(call)
    subjects: list[ast.expr] = call.args[:1] if name in _EVICTING_FUNCTIONS else []
    if isinstance(call.func, ast.Attribute) and name in _CLEARING_METHODS | _EVICTING_METHODS:
        subjects = [call.func.value]
    for subject in subjects:
        yield subject, _removal(name in _CLEARING_METHODS), None
        if name in _TAKING and not is_discarded:
            yield subject, Act.DRAWS, None
    if name in _DRAWING_FUNCTIONS and call.args:
        yield call.args[0], Act.DRAWS, None


def _assignment_acts(place: ast.expr, value: ast.expr, scope: Scope, names: Names) -> _Found:
    holder = place.value if isinstance(place, ast.Subscript) else place
    if isinstance(place, ast.Subscript) and not isinstance(place.slice, ast.Slice):
        keys = [place.slice, *names.values_of(place.slice, scope)]
        modulus = next((key.right for key in keys if _is_modulo(key)), None)  # type: ignore[attr-defined]
        if modulus is not None:
            yield holder, Act.KEEPS, modulus
        elif any(_is_own_index(key, scope) for key in keys):
            yield holder, Act.INDEXES, None
        elif isinstance(place.slice, ast.Constant):
            yield from _rebinding_acts(place, value)
        elif not isinstance(place.slice, ast.UnaryOp):
            yield holder, Act.OVERWRITES, None
    else:
        for each in _made_from(holder, value, scope, names) or [value]:
            yield from _rebinding_acts(holder, each)
    if _is_selection(holder, value, scope, names):
        yield holder, Act.SELECTS, None


def _made_from(holder: ast.expr, value: ast.expr, scope: Scope, names: Names) -> list[ast.expr]:
    """All that a variable is set to, if it carries the holder's content back to it."""
    values = names.values_of(value, scope) if isinstance(value, ast.Name) else []
    alike = (part for each in values for part in ast.walk(each) if type(part) is type(holder))
    is_carried = any(ast.unparse(part) == ast.unparse(holder) for part in alike)
    return [each for each in values if not is_blank(each)] if is_carried else []


def _rebinding_acts(place: ast.expr, value: ast.expr) -> _Found:
    while isinstance(value, ast.Call) and is_trim(value) and not value.args:
        value = getattr(value.func, "value", ast.Constant(0))  # ``.clone()`` and the like
    if isinstance(value, ast.Subscript) and (kept := _kept_by_slicing(value.slice)):
        yield place, Act.KEEPS, kept
    elif isinstance(value, ast.Call) and last_name(value) in ("nlargest", "nsmallest"):
        yield place, Act.KEEPS, value.args[0] if value.args else None
    elif is_blank(value) or is_trim(value):
        yield place, _removal(is_blank(value)), None


def _removal(is_of_all: bool) -> Act:
    return Act.REMOVES if is_of_all else Act.EVICTS


def _is_selection(
    holder: ast.expr, value: ast.expr, scope: Scope, names: Names, depth: int = 2
) -> bool:
    """``pool.pop()``, ``pool[:k]`` or ``[pool[i] for i in chosen]``, also through a variable.

    A part of the holder itself brings nothing old into it.
    """
    if isinstance(value, ast.ListComp | ast.GeneratorExp):
        if isinstance(value.elt, ast.Name):
            return ast.unparse(value.generators[0].iter) != ast.unparse(holder)
        return _is_selection(holder, value.elt, scope, names, depth)
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add):
        return _is_selection(holder, value.right, scope, names, depth)
    if isinstance(value, ast.Name) and depth:
        values = names.values_of(value, scope)
        return any(_is_selection(holder, each, scope, names, depth - 1) for each in values)
    if isinstance(value, ast.Subscript) and not isinstance(value.value, ast.Call):
        return ast.unparse(value.value) != ast.unparse(holder)
    return isinstance(value, ast.Call) and last_name(value) in _TAKING


def _measured(node: ast.expr) -> ast.expr | None:
    if isinstance(node, ast.Call) and last_name(node) == "len" and node.args:
        return node.args[0]
    if isinstance(node, ast.Call) and last_name(node) in ("size", "qsize"):
        return getattr(node.func, "value", None)
    return None


def _kept_by_slicing(part: ast.expr) -> ast.expr | None:
    """``k`` for ``[-k:]`` and ``[:k]``."""
    parts = part.elts if isinstance(part, ast.Tuple) else [part]
    for each in (each for each in parts if isinstance(each, ast.Slice)):
        if isinstance(each.lower, ast.UnaryOp) and each.upper is None:
            return each.lower.operand
        if each.lower is None and each.upper and not isinstance(each.upper, ast.UnaryOp):
            return each.upper
    return None


def _kept_by_deleting(part: ast.expr) -> ast.expr | None:
    """``k`` for ``[:-k]`` and ``[k:]``."""
    return (
        _kept_by_slicing(ast.Slice(part.upper, part.lower)) if isinstance(part, ast.Slice) else None
    )


def _is_modulo(node: ast.AST) -> bool:
    is_text = isinstance(getattr(getattr(node, "left", None), "value", None), str)
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not is_text


def _is_own_index(key: ast.expr, scope: Scope) -> bool:
    """``index``, ``int(index)`` or ``self.paths[index]``, in a dataset's ``__getitem__``."""
    if scope.name != "__getitem__" or len(scope.positional) < 2:
        return False
    while isinstance(key, ast.Subscript) or (isinstance(key, ast.Call) and len(key.args) == 1):
        if isinstance(key, ast.Call) and last_name(key) not in ("int", "str"):
            return False
        key = key.slice if isinstance(key, ast.Subscript) else key.args[0]
    return isinstance(key, ast.Name) and key.id == scope.positional[1]


def period_of(test: ast.expr) -> ast.BinOp | None:
    """``step % n`` in ``step % n == 0``."""
    return next((p for p in ast.walk(test) if isinstance(p, ast.BinOp) and _is_modulo(p)), None)
