"""The lines of source around a finding."""

from __future__ import annotations

import linecache
import os
import textwrap
from typing import NamedTuple

_CONTEXT = 2


class SourceLine(NamedTuple):
    number: int
    text: str
    blamed: bool


def excerpt(location: str | None) -> list[SourceLine]:
    """Empty if the file is gone, or has become too short."""
    path, _, digits = (location or "").rpartition(":")
    if not digits.isdecimal() or not _is_source(path):
        return []
    blamed = int(digits)
    linecache.checkcache(path)
    lines = linecache.getlines(path)
    if not 1 <= blamed <= len(lines):
        return []
    first = max(1, blamed - _CONTEXT)
    block = textwrap.dedent("".join(lines[first - 1 : blamed + _CONTEXT]).expandtabs(4))
    numbered = enumerate(block.rstrip().split("\n"), start=first)
    return [SourceLine(number, text, number == blamed) for number, text in numbered]


def _is_source(path: str) -> bool:
    # A log may come from anywhere, and must not pull arbitrary files into a page that gets
    # shared. A notebook's cells exist in linecache only.
    return path in linecache.cache or (path.endswith(".py") and os.path.isfile(path))
