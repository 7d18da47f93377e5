"""The statements of one file that may put something into an object, and how surely they do."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from memguard.measure.source.names import (
    ANY,
    Names,
    Reference,
    Scope,
    assignments,
    is_in_place,
    key_step,
    last_name,
)


class Force(IntEnum):
    """How good a reason a statement is for its target to hold more than before."""

    SETS_UP = 0  # builds a fresh object or counts: an answer only when there is no other
    USES = 1  # stores once, before the loop
    REBINDS = 2
    FEEDS = 3  # calls the object, calls a method that sounds like a store, or hands one on
    ACCUMULATES = 4  # the new value is made from the old
    ADDS = 5


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ADDING_METHODS = _words(
    "add append appendleft extend extendleft insert put put_nowait setdefault update __setitem__"
)
_ADDING_FUNCTIONS = _words("heappush insort insort_left insort_right setitem")
_ATTRIBUTE_SETTERS = _words("add_module register_buffer register_parameter __setattr__")
_FEEDING_METHOD = re.compile(
    r"_*(add|append|push|update|record|log|write|store|save|track|register|accumulate|collect"
    r"|remember|observe|enqueue|submit|send|forward|assign|frombytes|fromlist|fromfile)"
)
_KEEPS_NOTHING = _words("detach_ fill_ requires_grad_ share_memory_ zero_")
_BLANKS = _words(
    "Counter OrderedDict defaultdict deque empty empty_like full new_empty new_zeros ones"
    " ones_like zeros zeros_like"
)
_WRAPPERS = _words("array bytearray constant dict float int list set tensor tuple")
_TRIMS = _words(
    "clone copy cpu cuda detach dict filter float list max min nlargest nsmallest sorted to tuple"
)
_CONSTRUCTORS = _words("__init__ __post_init__ __setstate__ build")
_CACHE = re.compile(r"cache|memo", re.IGNORECASE)


@dataclass(frozen=True)
class Write:
    target: Reference
    force: Force
    line: int
    scope: Scope
    rebinds: bool = False  # it replaces the target instead of changing it
    builds: bool = field(default=False, kw_only=True)  # a constructor fills its own object


@dataclass(frozen=True)
class Handoff:
    """An object given to a function, which may store into it under its parameter's name."""

    argument: Reference
    callee: str
    parameter: int | str


def line_of(node: ast.expr) -> int:
    """The line on which an expression's last name is written."""
    if isinstance(node, ast.Call):
        return line_of(node.func)
    if isinstance(node, ast.Subscript):
        return line_of(node.value)
    return (node.end_lineno if isinstance(node, ast.Attribute) else None) or node.lineno


def is_constructor(scope: Scope) -> bool:
    return scope.cls is not None and scope.name in _CONSTRUCTORS


def find_writes(names: Names) -> Iterator[Write]:
    called = {id(node.func) for node, _ in names.nodes if isinstance(node, ast.Call)}
    for node, scope in names.nodes:
        if isinstance(node, ast.Call):
            yield from _call_writes(names, node, scope)
        elif isinstance(node, ast.withitem):  # a tape or a profiler records the block
            for target in names.resolve(node.context_expr, scope):
                yield Write(target, Force.FEEDS, node.context_expr.lineno, scope)
        elif isinstance(node, ast.AugAssign):
            force = Force.SETS_UP if is_blank(node.value) else Force.ACCUMULATES
            if isinstance(node.value, ast.List) and node.value.elts:
                force = Force.ADDS
            yield from _writes(names, node.target, scope, force)
        elif isinstance(node, ast.Attribute):
            if node.attr in _ADDING_METHODS and id(node) not in called:
                for target in names.resolve(node.value, scope):
                    yield Write(target, Force.FEEDS, line_of(node.value), scope)
        elif isinstance(node, ast.For):
            for name in (each for each in ast.walk(node.target) if isinstance(each, ast.Name)):
                yield from _writes(names, name, scope, Force.REBINDS, rebinds=True)
        else:
            for place, value in assignments(node):
                yield from _assignment_writes(names, place, value, scope)
    for function in names.functions:
        yield from _cache_writes(function)


def find_handoffs(names: Names) -> Iterator[Handoff]:
    for node, scope in names.nodes:
        if not isinstance(node, ast.Call):
            continue
        callee, positional = last_name(node), node.args
        if callee == "partial" and positional:
            callee, positional = last_name(positional[0]), positional[1:]
        arguments: list[tuple[int | str, ast.expr]] = list(enumerate(positional))
        arguments += [(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg]
        for parameter, value in arguments:
            for argument in names.resolve(value, scope):
                yield Handoff(argument, callee, parameter)


def rebound(targets: list[Reference]) -> list[Reference]:
    """Rebinding a name leaves alone whatever that name used to stand for."""
    literal = targets[0].steps[-1:] if targets else ()
    return [t for t in targets if t.steps[-1:] == literal] if literal else targets[:1]


def _writes(
    names: Names, place: ast.expr, scope: Scope, force: Force, *, rebinds: bool = False
) -> Iterator[Write]:
    targets = names.resolve(place, scope)
    for target in rebound(targets) if rebinds else targets:
        if not (is_constructor(scope) and target.cls):
            yield Write(target, force, line_of(place), scope, rebinds)
        elif force is Force.ADDS and _is_class_attribute(names, target):
            yield Write(target, Force.SETS_UP, line_of(place), scope)
        elif force >= Force.ACCUMULATES:
            yield Write(target, Force.USES, line_of(place), scope, builds=True)


def _is_class_attribute(names: Names, target: Reference) -> bool:
    """A constructor can make only such an attribute grow: once for each instance."""
    cls, steps = target.cls, target.steps
    return bool(cls and steps and not names.attribute_values(cls, steps[0].name))


def _assignment_writes(
    names: Names, place: ast.expr, value: ast.expr, scope: Scope
) -> Iterator[Write]:
    if isinstance(value, ast.Call) and last_name(value) in ("cache", "lru_cache"):
        for target in names.resolve(place, scope, hops=0):
            yield Write(target, Force.ADDS, line_of(place), scope)
        return
    force = _assignment_force(names, place, value, scope)
    if force is not None:
        yield from _writes(names, place, scope, force, rebinds=True)


def _assignment_force(names: Names, place: ast.expr, value: ast.expr, scope: Scope) -> Force | None:
    if isinstance(place, ast.Subscript) and isinstance(place.slice, ast.Slice):
        return None if is_blank(value) or is_trim(value) else Force.REBINDS
    if isinstance(place, ast.Subscript) and key_step(place.slice).name == ANY:
        return Force.SETS_UP if is_blank(value) else Force.ADDS
    if is_blank(value):
        return None
    if _reads(names, value, place, scope):
        return None if is_trim(value) else Force.ACCUMULATES
    builds = isinstance(value, ast.Call) and last_name(value)[:1].isupper()
    return Force.SETS_UP if builds or scope.name in ("setup", "reset") else Force.REBINDS


def _reads(names: Names, value: ast.expr, place: ast.expr, scope: Scope) -> bool:
    """Whether a value is computed from the present content of the place it is assigned to."""
    own = {(r.variable, r.steps) for r in names.resolve(place, scope, hops=0)}
    return any(
        (read.variable, read.steps[:length]) in own
        for part in ast.walk(value)
        if isinstance(part, ast.expr)
        for read in names.resolve(part, scope)
        for length in range(len(read.steps) + 1)
    )


def is_blank(value: ast.expr) -> bool:
    if isinstance(value, ast.List | ast.Tuple | ast.Set):
        return all(map(is_blank, value.elts))
    if isinstance(value, ast.Dict):
        return all(map(is_blank, value.values))
    if isinstance(value, ast.ListComp):
        return is_blank(value.elt)
    if isinstance(value, ast.DictComp):
        return is_blank(value.value)
    if isinstance(value, ast.UnaryOp):
        return is_blank(value.operand)
    if isinstance(value, ast.BinOp):  # [None] * size
        return (
            isinstance(value.op, ast.Mult)
            and isinstance(value.left, ast.List)
            and is_blank(value.left)
        )
    if isinstance(value, ast.Call):
        name = last_name(value)
        return name in _BLANKS or (name in _WRAPPERS and all(map(is_blank, value.args)))
    return isinstance(value, ast.Constant)


def is_trim(value: ast.expr) -> bool:
    """Whether a value made from the old content can only be a part or a copy of it."""
    if isinstance(value, ast.List):
        return len(value.elts) == 1 and is_trim(value.elts[0])
    if isinstance(value, ast.Subscript):
        return bool(last_name(value.value)) and (
            not isinstance(value.value, ast.Call) or is_trim(value.value)
        )
    if isinstance(value, ast.Call):
        joins = any(isinstance(part, ast.BinOp | ast.Starred) for part in ast.walk(value))
        joins |= last_name(value) in ("max", "min") and len(value.args) > 1
        inner = getattr(value.func, "value", None)
        if isinstance(inner, ast.Call) and not is_trim(inner):
            return False
        return last_name(value) in _TRIMS and not joins
    return isinstance(value, ast.ListComp | ast.DictComp | ast.SetComp) and any(
        clause.ifs for clause in value.generators
    )


def _call_writes(names: Names, call: ast.Call, scope: Scope) -> Iterator[Write]:
    name, arguments = last_name(call), call.args
    receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
    if name == "partial" and len(arguments) > 1:
        if last_name(arguments[0]) in _ADDING_FUNCTIONS | _ADDING_METHODS:
            for target in names.resolve(arguments[1], scope):
                yield Write(target, Force.FEEDS, line_of(arguments[1]), scope)
    elif name in _ADDING_FUNCTIONS and arguments:
        yield from _writes(names, arguments[0], scope, Force.ADDS)
    elif name in ("redirect_stdout", "redirect_stderr") and arguments:
        yield from _writes(names, arguments[0], scope, Force.FEEDS)
    elif name == "print":
        for stream in (keyword.value for keyword in call.keywords if keyword.arg == "file"):
            yield from _writes(names, stream, scope, Force.ADDS)
    elif name == "setattr" and len(arguments) == 3:
        yield from _setter_writes(names, call, arguments[0], arguments[1], arguments[2], scope)
    elif receiver and name in _ATTRIBUTE_SETTERS and len(arguments) > 1:
        yield from _setter_writes(names, call, receiver, arguments[0], arguments[1], scope)
    elif arguments or call.keywords:
        if receiver and (force := _method_force(call)) is not None:
            yield from _writes(names, receiver, scope, force)
        if receiver is None or name not in _ADDING_METHODS:
            yield from _writes(names, call.func, scope, Force.FEEDS)


def _method_force(call: ast.Call) -> Force | None:
    name = last_name(call)
    if name == "setdefault" and all(map(is_blank, call.args[1:])):
        return Force.SETS_UP
    if name in _ADDING_METHODS:
        return Force.ADDS
    if is_in_place(name):
        return None if name in _KEEPS_NOTHING else Force.ACCUMULATES
    return Force.FEEDS if _FEEDING_METHOD.match(name) else None


def _setter_writes(
    names: Names, call: ast.Call, owner: ast.expr, key: ast.expr, value: ast.expr, scope: Scope
) -> Iterator[Write]:
    place = ast.copy_location(ast.Attribute(owner, key_step(key).name), call)
    place.end_lineno = key.lineno
    yield from _assignment_writes(names, place, value, scope)


def _cache_writes(function: Scope) -> Iterator[Write]:
    for decorator in getattr(function.node, "decorator_list", ()):
        if function.name and function.parent and _CACHE.search(last_name(decorator)):
            target = Reference(function.name, function.parent, is_cache=True)
            yield Write(target, Force.ADDS, decorator.lineno, function)
