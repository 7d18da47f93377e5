"""Which statements cannot be running, by the program's settings and by who calls what."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from memguard.measure.source.names import Scope, last_name
from memguard.measure.source.program import File, Program
from memguard.measure.source.writes import is_constructor


@dataclass(frozen=True)
class Running:
    """What the live program shows."""

    settings: Mapping[str, object] = field(default_factory=dict)  # by the last name
    scopes: Mapping[str, str] = field(default_factory=dict)  # the function of each live local
    functions: Collection[str] = ()  # on a stack now
    inherited: Collection[str] = ()  # methods of the owner's library bases, which those may call


class Liveness:
    def __init__(self, program: Program, running: Running) -> None:
        self._program, self._running = program, running

    def is_dead(self, file: File, scope: Scope, line: int, depth: int = 2) -> bool:
        """Whether a setting rules the line out, or every mention of the function around it."""
        for block in file.phases.blocks_around(line):
            if isinstance(block, ast.If) and line >= block.body[0].lineno:
                is_first_branch = line <= (block.body[-1].end_lineno or 0)
                if self._truth(block.test, file, scope) is (not is_first_branch):
                    return True
        if self._has_left_before(file, scope, line):
            return True
        if not depth or not self._needs_a_mention(file, scope):
            return False
        mentions = self._mentions(scope)
        if not mentions:  # a library may call any object's method, such as a stream's ``write``
            return scope.cls is None
        return all(self.is_dead(*mention, depth - 1) for mention in mentions)

    def is_doubtful(self, file: File, scope: Scope) -> bool:
        """A method that nothing in sight calls."""
        return self._needs_a_mention(file, scope) and not self._mentions(scope)

    def _has_left_before(self, file: File, scope: Scope, line: int) -> bool:
        statements = getattr(scope.node, "body", None)
        return isinstance(statements, list) and any(
            isinstance(each, ast.If)
            and (each.end_lineno or 0) < line
            and isinstance(each.body[-1], ast.Return)
            and self._truth(each.test, file, scope) is True
            for each in statements
        )

    def _needs_a_mention(self, file: File, scope: Scope) -> bool:
        name = getattr(scope.node, "name", None)
        is_decorated = bool(getattr(scope.node, "decorator_list", ()))
        if not name or name in self._running.functions or is_decorated:
            return False
        if scope.cls is None:
            return True
        is_hook = file.phases.own_phase(scope) or name.startswith(("on_", "__"))
        return not (is_hook or name in ("forward", "call") or name in self._running.inherited)

    def _mentions(self, function: Scope) -> list[tuple[File, Scope, int]]:
        name = function.name or ""
        return [
            (file, scope, getattr(node, "lineno", 0))
            for file in self._program.mentioning(name)
            for node, scope in file.names.nodes
            if scope is not function and _spells(node, name)
        ]

    def _truth(self, test: ast.expr, file: File, scope: Scope) -> bool | None:
        """None: it may be either."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self._truth(test.operand, file, scope)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            parts = {self._truth(value, file, scope) for value in test.values}
            decisive = isinstance(test.op, ast.Or)
            return decisive if decisive in parts else (None if None in parts else not decisive)
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            sides = [self._value(side, file, scope) for side in (test.left, *test.comparators)]
            is_equality = isinstance(test.ops[0], ast.Eq | ast.Is)
            if all(sides) and (is_equality or isinstance(test.ops[0], ast.NotEq | ast.IsNot)):
                return (sides[0] == sides[1]) is is_equality
        value = self._value(test, file, scope)
        return bool(value[0]) if value else None

    def _value(self, node: ast.expr, file: File, scope: Scope) -> tuple[object, ...]:
        """Empty unless the value is known and stays as it is."""
        if isinstance(node, ast.Constant):
            return (node.value,)
        name = last_name(node)
        if not isinstance(node, ast.Name | ast.Attribute) or name not in self._running.settings:
            return ()
        if isinstance(node, ast.Name) and (home := file.names.home(name, scope)).node:
            is_stored = any(_stores(n, name) for n, _ in file.names.nodes)
            is_steady = self._running.scopes.get(name) == home.name and not is_stored
        else:
            is_steady = self._is_set_once(name)
        return (self._running.settings[name],) if is_steady else ()

    def _is_set_once(self, name: str) -> bool:
        """A name that the program never sets is a library's, which may change it at any time."""
        option = re.compile(f"--{re.escape(name).replace('_', '[-_]')}")
        is_declared = False
        for file in self._program.mentioning(name, f"--{name.replace('_', '-')}"):
            for node, scope in file.names.nodes:
                if _stores(node, name):
                    line = getattr(node, "lineno", 0)
                    if not (is_constructor(scope) or file.phases.runs_once(scope, line)):
                        return False
                    is_declared = True
                elif isinstance(node, ast.ClassDef):
                    fields = (getattr(each, "target", None) for each in node.body)
                    is_declared |= any(each and _stores(each, name) for each in fields)
                elif isinstance(node, ast.Constant) and type(node.value) is str:
                    is_declared |= bool(option.fullmatch(node.value))
        return is_declared


def _spells(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Constant):  # for ``getattr``
        return type(node.value) is str and node.value == name
    if isinstance(node, ast.alias):
        return node.name == name and node.asname is not None
    return isinstance(node, ast.Name | ast.Attribute) and last_name(node) == name


def _stores(node: ast.AST, name: str) -> bool:
    is_place = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_place and last_name(node) == name
