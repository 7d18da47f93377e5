"""The program's own source: whether it has been edited, and what it does with a name."""

from __future__ import annotations

import ast
import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from memguard.interpreter.introspect import instance_dict
from memguard.interpreter.syntax import parse_quietly
from memguard.measure.user_code import user_modules

_ADDING = frozenset(("append", "appendleft", "extend", "add", "update", "insert"))


class Sources:
    """As they were when the fit began. An edit after that changes nothing that is running."""

    def __init__(self, started: float, generated: set[str]) -> None:
        """``generated`` are the files that the process has written since it ``started``."""
        self.digests: dict[str, str] = {}
        self.assigned: set[str] = set()  # the attributes that it assigns to
        self._started, self._generated = started, generated
        self._added_to: set[str] = set()
        self._read: set[str] = set()
        self.read_new_modules()

    def read_new_modules(self) -> None:
        paths = {os.path.abspath(instance_dict(m).get("__file__") or "") for m in user_modules()}
        for path in paths - self.digests.keys() - self._generated:
            if path.endswith(".py") and os.path.isfile(path):
                tree = _parse(path)
                is_newer = self._started < os.path.getmtime(path) < time.time()
                self.digests[path] = "not what was loaded" if is_newer else _digest(tree)
                self._note_names(tree)

    def is_only_added_to(self, name: object) -> bool:
        return name in self._added_to and name not in self._read

    def _note_names(self, tree: ast.AST) -> None:
        receivers = {id(node) for node in _receivers(tree)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._read.add(node.value)  # as by ``getattr``
            elif isinstance(node, ast.Name | ast.Attribute):
                name = node.id if isinstance(node, ast.Name) else node.attr
                if isinstance(node.ctx, ast.Load):
                    (self._added_to if id(node) in receivers else self._read).add(name)
                elif isinstance(node, ast.Attribute):
                    self.assigned.add(name)


def edits(digests: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each file whose code is no longer the same. Comments and layout may change."""
    for path, digest in digests.items():
        if _digest(_parse(path)) != digest:
            yield f"{path} has changed since the run began"


def _parse(path: str) -> ast.AST:
    with suppress(OSError):
        return parse_quietly(Path(path).read_bytes()) or ast.Pass()
    return ast.Pass()


def _digest(tree: ast.AST) -> str:
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:32]


def _receivers(tree: ast.AST) -> Iterator[ast.AST]:
    """The ``x`` of each ``x.append(...)``, ``x[key] = ...`` and ``x[key].append(...)``."""
    for node in ast.walk(tree):
        is_call = isinstance(node, ast.Attribute) and node.attr in _ADDING
        if is_call or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)):
            receiver = node.value  # type: ignore[attr-defined]
            while isinstance(receiver, ast.Subscript):
                receiver = receiver.value
            yield receiver
