"""What a frame's source says around its current line."""

from __future__ import annotations

import ast
from collections.abc import Collection

from memguard.measure.source.names import last_name, spans
from memguard.measure.source.program import parse_file

_EXITS = ("exit", "_exit", "abort")
_COLLECTORS = ("list", "tuple", "set", "dict", "sorted")


def names_at(path: str, line: int) -> tuple[frozenset[str], frozenset[str]]:
    """The variables and attributes that the statement reads, and those that it binds."""
    nodes = [node for node in _parts_at(path, line) if isinstance(node, ast.Name | ast.Attribute)]
    return (
        frozenset(last_name(node) for node in nodes if isinstance(node.ctx, ast.Load)),
        frozenset(last_name(node) for node in nodes if isinstance(node.ctx, ast.Store)),
    )


def collects_at(path: str, line: int) -> bool:
    """Whether the statement gathers items in a container that no variable has until it is whole."""
    return any(map(_collects, _parts_at(path, line)))


def may_go_on(path: str, line: int, error: Collection[str], *, only_to_retry: bool) -> bool:
    """Whether a handler around the line may catch an error of these classes, and not end in it."""
    is_in_loop = False
    for node in _around(path, line):
        if isinstance(node, ast.FunctionDef | ast.For | ast.While):
            is_in_loop = not isinstance(node, ast.FunctionDef)
        elif isinstance(node, ast.Try) and line <= (node.body[-1].end_lineno or 0):
            handler = next((each for each in node.handlers if _catches(each, error)), None)
            if handler and not _ends(handler.body[-1]) and (is_in_loop or not only_to_retry):
                return True
            if handler and is_in_loop and _may_leave_early(handler):
                return True
    return False


def _parts_at(path: str, line: int) -> list[ast.AST]:
    """The nodes of the innermost statement, without those of its body."""
    statements = [node for node in _around(path, line) if isinstance(node, ast.stmt)]
    parts = ast.iter_child_nodes(statements[-1]) if statements else ()
    return [node for part in parts if not isinstance(part, ast.stmt) for node in ast.walk(part)]


def _collects(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id in _COLLECTORS and bool(node.args)
    return isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp)


def _around(path: str, line: int) -> list[ast.AST]:
    """The nodes that span the line, outermost first."""
    found: list[ast.AST] = []
    node: ast.AST | None = parse_file(path)
    while node is not None:
        found.append(node)
        in_cases = (each for case in getattr(node, "cases", ()) for each in case.body)
        parts = (*ast.iter_child_nodes(node), *in_cases)
        below = (n for n in parts if isinstance(n, ast.stmt | ast.ExceptHandler))
        node = next((n for n in below if spans(n, line)), None)
    return found


def _catches(handler: ast.ExceptHandler, error: Collection[str]) -> bool:
    return handler.type is None or any(last_name(node) in error for node in ast.walk(handler.type))


def _ends(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    is_exit = isinstance(call, ast.Call) and last_name(call) in _EXITS
    return is_exit or isinstance(statement, ast.Raise)


def _may_leave_early(handler: ast.ExceptHandler) -> bool:
    """As in ``if "out of memory" in str(error): continue``, before a ``raise``."""
    return any(isinstance(node, ast.Continue | ast.Break) for node in ast.walk(handler))
