"""The lines of source around a finding, without the text in them that may be a secret."""

from __future__ import annotations

import ast
import linecache
import os
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from memguard.interpreter.syntax import parse_quietly
from memguard.records.redaction import HIDDEN, is_name

_CONTEXT = 2
_MASK = '"\N{HORIZONTAL ELLIPSIS}"'
_FORMATTED = ("JoinedStr", "TemplateStr")


class SourceLine(NamedTuple):
    number: int
    text: str
    blamed: bool


def excerpt(location: str | None) -> list[SourceLine]:
    """Empty if the file is gone, has become too short, or cannot be parsed to find its strings."""
    path, _, digits = (location or "").rpartition(":")
    if not digits.isdecimal() or not _is_source(path):
        return []
    blamed = int(digits)
    linecache.checkcache(path)
    lines = linecache.getlines(path)
    if not 1 <= blamed <= len(lines) or (tree := parse_quietly("".join(lines))) is None:
        return []
    first, strings = max(1, blamed - _CONTEXT), sorted(_strings(tree), key=_start, reverse=True)
    shown = enumerate(lines[first - 1 : blamed + _CONTEXT], start=first)
    masked = "\n".join(_masked(line, number, strings) for number, line in shown)
    block = textwrap.dedent(masked.expandtabs(4))
    numbered = enumerate(block.rstrip().split("\n"), start=first)
    return [SourceLine(number, text, number == blamed) for number, text in numbered]


def _strings(tree: ast.AST) -> Iterator[ast.expr]:
    """All but keys such as ``batch["labels"]``. Anywhere else, a plain word may be a password."""
    pending = [tree]
    while pending:
        node = pending.pop()
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
        if isinstance(node, ast.expr) and (is_text or type(node).__name__ in _FORMATTED):
            yield node
        elif isinstance(node, ast.Subscript) and _is_plain_key(node.slice):
            pending.append(node.value)
        else:
            pending += ast.iter_child_nodes(node)


def _is_plain_key(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and is_name(node.value)


def _start(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _masked(line: str, number: int, strings: list[ast.expr]) -> str:
    """``strings`` come last first, so that each leaves the columns of the next as they were."""
    code = line.rstrip("\r\n").encode(errors="replace")  # columns count bytes
    for string in strings:
        if string.lineno <= number <= (string.end_lineno or string.lineno):
            start = string.col_offset if number == string.lineno else len(code) - len(code.lstrip())
            end = string.end_col_offset if number == string.end_lineno else len(code)
            code = code[:start] + _MASK.encode() + code[end:]
    text = code.decode(errors="replace").partition("#")[0].rstrip()
    return re.sub(r"\w+", lambda word: word[0] if is_name(word[0]) else HIDDEN, text)


def _is_source(path: str) -> bool:
    # A log may come from anywhere, and must not pull arbitrary files into a page that gets
    # shared. A notebook's cells exist in linecache only.
    return path in linecache.cache or (path.endswith(".py") and os.path.isfile(path))
