"""What the names in one file refer to: its scopes, their variables, and aliases between them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

ANY = "*"  # an index, or a key that is not a literal string

_MAX_ALIAS_HOPS = 3
_MAX_MEANINGS = 16

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True, eq=False)
class Scope:
    """A function body, or with no ``node`` the top level of a file."""

    node: Function | None = None
    parent: Scope | None = None
    cls: str | None = None  # the class that it is a method of

    @property
    def name(self) -> str | None:
        """The nearest function that has a name."""
        return getattr(self.node, "name", None) or (self.parent.name if self.parent else None)

    @property
    def positional(self) -> list[str]:
        if self.node is None:
            return []
        return [each.arg for each in self.node.args.posonlyargs + self.node.args.args]

    @property
    def receiver(self) -> str | None:
        """A method's ``self`` or ``cls``, whatever it is called."""
        if self.cls is None or not self.positional or self.decorated("staticmethod"):
            return None
        return self.positional[0]

    def decorated(self, *names: str) -> bool:
        return any(last_name(each) in names for each in getattr(self.node, "decorator_list", ()))

    def outward(self) -> Iterator[Scope]:
        yield self
        if self.parent:
            yield from self.parent.outward()


@dataclass(frozen=True)
class Step:
    name: str
    is_key: bool = False


@dataclass(frozen=True)
class Reference:
    """A variable and the attributes and keys below it, such as ``self.log["loss"]``."""

    variable: str
    home: Scope  # where the variable is bound
    steps: tuple[Step, ...] = ()
    is_alias: bool = False  # the variable is another name for something known
    is_cache: bool = False  # the variable is a memoised function

    @property
    def cls(self) -> str | None:
        """The class whose instance the variable is, if it is a method's ``self``."""
        return self.home.cls if self.variable == self.home.receiver else None

    def below(self, *steps: Step) -> Reference:
        return replace(self, steps=self.steps + steps)


def last_name(node: ast.AST) -> str:
    """``cat`` for ``torch.cat`` and for ``torch.cat(...)``."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def spans(block: ast.stmt | ast.ExceptHandler, line: int) -> bool:
    return block.lineno <= line <= (block.end_lineno or 0)


def key_step(key: ast.expr, *, is_key: bool = True) -> Step:
    literal = key.value if isinstance(key, ast.Constant) else None
    return Step(literal if isinstance(literal, str) else ANY, is_key)


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")


def assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each ``(target, value)`` of an assignment, with tuples taken apart."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _unpack(target, node.value)
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value


def _unpack(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Starred):
        yield target.value, value
    elif isinstance(target, ast.Tuple | ast.List):
        values = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for index, part in enumerate(target.elts):
            yield from _unpack(part, values[index] if len(values) == len(target.elts) else value)
    else:
        yield target, value


def _element_of(iterable: ast.expr) -> ast.expr:
    return ast.Subscript(iterable, ast.Constant(0))


def _loop_bindings(target: ast.expr, iterable: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(iterable, ast.Tuple | ast.List):
        for element in iterable.elts:
            yield from _unpack(target, element)
    elif isinstance(target, ast.Tuple) and isinstance(iterable, ast.Call) and target.elts:
        if last_name(iterable) == "zip":
            for part, source in zip(target.elts, iterable.args, strict=False):
                yield from _loop_bindings(part, source)
        elif last_name(iterable) == "enumerate" and iterable.args:
            yield from _loop_bindings(target.elts[-1], iterable.args[0])
        elif last_name(iterable) == "items":
            yield target.elts[-1], _element_of(iterable)
    else:
        yield target, _element_of(iterable)


class Names:
    """One file's syntax tree, with the scope of each node and the values of each name."""

    def __init__(self, tree: ast.Module) -> None:
        self.top = Scope()
        self.nodes: list[tuple[ast.AST, Scope]] = []
        self.functions: list[Scope] = []
        self.classes: set[str] = set()
        self._bound: set[tuple[Scope, str]] = set()
        self._borrowed: set[tuple[Scope, str]] = set()  # declared global or nonlocal
        self._values: dict[tuple[Scope, str], list[tuple[ast.expr, Scope]]] = defaultdict(list)
        self._attributes: dict[tuple[str, str], list[tuple[ast.expr, Scope]]] = defaultdict(list)
        self._published: dict[tuple[Scope, str], list[tuple[ast.expr, Scope]]] = defaultdict(list)
        self._enter(tree, self.top, None)
        for node, scope in self.nodes:
            self._note_values(node, scope)

    def attribute_values(self, cls: str, attribute: str) -> list[ast.expr]:
        """What the methods of a class assign to ``self.<attribute>``."""
        return [value for value, _ in self._attributes.get((cls, attribute), ())]

    def values_of(self, node: ast.expr, scope: Scope) -> list[ast.expr]:
        """What is assigned to a variable, or to an attribute of ``self``."""
        if isinstance(node, ast.Name):
            return [
                value for value, _ in self._values.get((self.home(node.id, scope), node.id), ())
            ]
        is_own = isinstance(node, ast.Attribute) and last_name(node.value) == scope.receiver
        return self.attribute_values(scope.cls or "", last_name(node)) if is_own else []

    def home(self, variable: str, scope: Scope) -> Scope:
        for each in scope.outward():
            if (each, variable) in self._bound and (each, variable) not in self._borrowed:
                return each
        return self.top

    def resolve(self, node: ast.expr, scope: Scope, hops: int = _MAX_ALIAS_HOPS) -> list[Reference]:
        """Every way to name the object that an expression gives, the literal one first."""
        if isinstance(node, ast.Name):
            return self._resolve_variable(node.id, scope, hops)
        if isinstance(node, ast.Attribute):
            return self._resolve_attribute(node, scope, hops)
        if isinstance(node, ast.Subscript):
            step = key_step(node.slice)
            return [each.below(step) for each in self.resolve(node.value, scope, hops)]
        if isinstance(node, ast.Call):
            return self._resolve_call(node, scope, hops)
        if isinstance(node, ast.IfExp):
            return self._resolve_all([(node.body, scope), (node.orelse, scope)], hops)
        if isinstance(node, ast.BoolOp):
            return self._resolve_all([(value, scope) for value in node.values], hops)
        return []

    def _resolve_all(self, values: list[tuple[ast.expr, Scope]], hops: int) -> list[Reference]:
        if hops < 0:
            return []
        found = (
            each for v, scope in values[:_MAX_MEANINGS] for each in self.resolve(v, scope, hops)
        )
        return list(dict.fromkeys(found))[:_MAX_MEANINGS]

    def _resolve_variable(self, variable: str, scope: Scope, hops: int) -> list[Reference]:
        home = self.home(variable, scope)
        values = self._values.get((home, variable), [])
        if home is not scope:
            # After ``self.rows = rows``, a closure that fills ``rows`` fills the attribute.
            values = values + self._published.get((home, variable), [])
        others = self._resolve_all(values, hops - 1)
        is_alias = any(each.steps and each.steps[-1].name != ANY for each in others)
        return [Reference(variable, home, is_alias=is_alias), *others]

    def _resolve_attribute(self, node: ast.Attribute, scope: Scope, hops: int) -> list[Reference]:
        parents = self.resolve(node.value, scope, hops)
        if node.attr in ("__class__", "__dict__", "_buffers"):
            return parents
        found = [parent.below(Step(node.attr)) for parent in parents]
        for parent in parents:
            if parent.cls and not parent.steps:
                values = self._attributes.get((parent.cls, node.attr), [])
                found += self._resolve_all(values, hops - 1)
        return found

    def _resolve_call(self, node: ast.Call, scope: Scope, hops: int) -> list[Reference]:
        name = last_name(node)
        if isinstance(node.func, ast.Attribute):
            if name in ("get", "setdefault") and node.args:
                return self.resolve(ast.Subscript(node.func.value, node.args[0]), scope, hops)
            if name in ("get", "values", "items") or is_in_place(name):
                return self.resolve(node.func.value, scope, hops)
        elif name == "getattr" and len(node.args) > 1:
            step = key_step(node.args[1], is_key=False)
            return [each.below(step) for each in self.resolve(node.args[0], scope, hops)]
        elif name in ("type", "vars") and node.args:
            return self.resolve(node.args[0], scope, hops)
        return []

    def _enter(self, node: ast.AST, scope: Scope, cls: str | None) -> None:
        self.nodes.append((node, scope))
        if isinstance(node, Function):
            self._bound.add((scope, "" if cls else getattr(node, "name", "")))
            outer, scope, cls = scope, Scope(node, scope, cls), None
            self.functions.append(scope)
            for part in [*getattr(node, "decorator_list", ()), *node.args.defaults]:
                self._enter(part, outer, None)
            parameters = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
            self._bound.update((scope, each.arg) for each in parameters)
            for statement in node.body if isinstance(node.body, list) else [node.body]:
                self._enter(statement, scope, None)
            return
        if isinstance(node, ast.ClassDef):
            cls = node.name
            self.classes.add(cls)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            self._borrowed.update((scope, name) for name in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self._bound.add((scope, node.id))
        for child in ast.iter_child_nodes(node):
            if not (cls and isinstance(child, ast.Assign | ast.AnnAssign)):
                self._enter(child, scope, cls)

    def _note_values(self, node: ast.AST, scope: Scope) -> None:
        if isinstance(node, ast.For | ast.comprehension):
            bindings = list(_loop_bindings(node.target, node.iter))
        else:
            bindings = list(assignments(node))
        if isinstance(node, ast.Assign):
            bindings += [(a, b) for a in node.targets for b in node.targets if a is not b]
        for target, value in bindings:
            self._note_value(target, value, scope)
        if isinstance(node, ast.Return) and node.value and scope.cls and scope.name:
            if scope.decorated("property", "cached_property"):
                self._attributes[scope.cls, scope.name].append((node.value, scope))
        elif isinstance(node, Function):
            self._note_defaults(node, scope)

    def _note_value(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self._values[self.home(target.id, scope), target.id].append((value, scope))
        elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
            owner = Reference(target.value.id, self.home(target.value.id, scope))
            if owner.cls:
                self._attributes[owner.cls, target.attr].append((value, scope))
            if isinstance(value, ast.Name):
                self._published[self.home(value.id, scope), value.id].append((target, scope))

    def _note_defaults(self, node: Function, outer: Scope) -> None:
        arguments = node.args
        defaults = [
            *zip(
                (arguments.posonlyargs + arguments.args)[::-1],
                arguments.defaults[::-1],
                strict=False,
            ),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        for parameter, default in defaults:
            if default:
                scope = next(each for each in self.functions if each.node is node)
                self._values[scope, parameter.arg].append((default, outer))
