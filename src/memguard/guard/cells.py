"""Which cell of a notebook is running. Each edit, or even each run, makes a cell a new file."""

from __future__ import annotations

import inspect
import linecache
import re
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import count
from types import FrameType

from memguard.analysis.thresholds import KEPT

_ASSIGNED = re.compile(r"^(\w[\w, ]*)=(?!=)", re.MULTILINE)


def is_in_a_cell(frame: FrameType) -> bool:
    return "get_ipython" in frame.f_globals and "__file__" not in frame.f_globals


class Cells:
    """Knows a cell by the id that Jupyter gives it, and without one by the names in it."""

    def __init__(self) -> None:
        self._names: OrderedDict[int, frozenset[str]] = OrderedDict()  # the latest last
        self._serials = count()
        self._file = ""
        self._lines: list[tuple[int, ...]] = []  # those in that file that have started a fit

    def place(self, frames: Sequence[FrameType]) -> Hashable:
        """The cell among these frames, and which of its statements that start fits this is."""
        tops = [
            f for f in frames if is_in_a_cell(f) and not f.f_code.co_flags & inspect.CO_OPTIMIZED
        ]
        if not tops:
            return None
        file, lines = tops[-1].f_code.co_filename, tuple(frame.f_lineno for frame in tops)
        if file != self._file:
            self._file, self._lines = file, []
        if lines not in self._lines:
            self._lines.append(lines)
        return _given_id(tops[-1]) or self._recognise(_names(tops)), self._lines.index(lines)

    def _recognise(self, names: frozenset[str]) -> int:
        """An edit changes values and adds or removes code. Another cell has other variables."""
        same = [serial for serial, known in self._names.items() if known == names]
        edited = [serial for serial, known in self._names.items() if known < names or known > names]
        serial = (same or edited or [next(self._serials)])[-1]
        self._names[serial] = names
        self._names.move_to_end(serial)
        if len(self._names) > KEPT:
            self._names.popitem(last=False)
        return serial


def _given_id(frame: FrameType) -> str | None:
    with suppress(AttributeError):
        cell_id = frame.f_globals["get_ipython"].__self__.displayhook.exec_result.info.cell_id
        return cell_id if type(cell_id) is str else None
    return None


def _names(tops: Sequence[FrameType]) -> frozenset[str]:
    """Those that the running statement uses, and those that the rest of its cell assigns."""
    source = "".join(linecache.getlines(tops[-1].f_code.co_filename))
    assigned = re.findall(r"\w+", " ".join(_ASSIGNED.findall(source)))
    return frozenset(assigned).union(*(frame.f_code.co_names for frame in tops))
