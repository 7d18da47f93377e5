"""``memguard.snapshot``: who holds memory now, with no fit."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from memguard.analysis.holders import holders_of
from memguard.interpreter import signals
from memguard.measure.counters.reader import Counters
from memguard.measure.scene.models import is_model
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.census import start_walk
from memguard.measure.walk.roots import Roots, Subject
from memguard.records import Holder
from memguard.records.observations import Holding
from memguard.records.paths import Route
from memguard.records.units import counted, format_bytes
from memguard.reporting import text

_OBJECTS = 300_000  # about a second's walk, which the user has asked for
_SHOWN = 10
_CUT_SHORT = "there were too many objects to read them all, so some holders may be understated"


@dataclass(frozen=True, repr=False)
class Snapshot:
    """Who held memory at one moment, or who gained it between two. It keeps no object alive.

    Attributes:
        holders: Each with a ``path``, its ``bytes`` and their ``device``, largest first.
    """

    holders: list[Holder]
    _in_use: Mapping[str, int]  # by device
    _remarks: tuple[str, ...]
    # Down to the smallest, or one that has only outgrown the list would count as new in full.
    _holdings: Mapping[Route, Holding] | None = None  # None in a difference
    _freed: list[Holder] = field(default_factory=list)

    def since(self, earlier: Snapshot) -> Snapshot:
        """The holders that have grown since ``earlier``, each with the bytes that it gained."""
        if not isinstance(earlier, Snapshot):
            raise TypeError(f"since() takes a snapshot, not {type(earlier).__name__}")
        if self._holdings is None or earlier._holdings is None:
            raise ValueError("since() compares two results of memguard.snapshot(), not differences")
        devices = {**earlier._in_use, **self._in_use}
        return Snapshot(
            holders_of(self._holdings, less=earlier._holdings),
            {d: self._in_use.get(d, 0) - earlier._in_use.get(d, 0) for d in devices},
            tuple(dict.fromkeys((*earlier._remarks, *self._remarks))),
            _freed=holders_of(earlier._holdings, less=self._holdings),
        )

    def __str__(self) -> str:
        is_difference = self._holdings is None
        held = format_bytes(sum(holder.bytes for holder in self.holders))
        claim = f"grew by {held}" if is_difference else f"with {held}"
        title = f"{counted(len(self.holders), 'holder')} {claim}"
        if not self.holders:
            title = "no holder grew" if is_difference else "no variable holds much"
        rows = [
            *text.holder_rows(self.holders, _SHOWN, "grew" if is_difference else "holder"),
            *text.holder_rows(self._freed, _SHOWN, "shrank"),
        ]
        for device, size in self._in_use.items():
            change = (" more" if size >= 0 else " less") if is_difference else ""
            rows.append(("memory", f"{device}: {format_bytes(abs(size))}{change} in use, in all"))
        rows += [("note", remark) for remark in self._remarks]
        return text.format_block(title, rows + text.last_error_rows(self.holders))

    __repr__ = __str__


def snapshot() -> Snapshot:
    """Who holds memory now, among the variables of your modules and running functions.

    Print it, or compare two: ``print(later.since(earlier))``. It runs none of your code.
    """
    with signals.deferred():
        reading = Counters(None).read(thorough=True)
        with Catalogue().reading("snapshot", seconds=2) as catalogue:
            # In a call of its own, so that the program's objects are let go before the turn ends.
            holdings, remarks = _walk(catalogue)
    in_use = {device: reading.allocated(device) for device in reading.memory}
    return Snapshot(holders_of(holdings), in_use, remarks, holdings)


def _walk(catalogue: Catalogue) -> tuple[dict[Route, Holding], tuple[str, ...]]:
    roots = Roots(Subject(model=None), threading.get_ident(), catalogue)
    walk = start_walk(roots, catalogue)
    variables = [edge for tier in roots.tiers for edge in tier if edge[1] is not None]
    walk.reserve(variables)
    # Models go first, or an optimizer, with its shorter way to them, is charged the weights.
    models = [(name, obj) for name, obj in variables if is_model(obj, catalogue)]
    is_whole = all([walk.run(models, _OBJECTS), walk.run(variables, _OBJECTS)])
    remarks = (*sorted(catalogue.turn.skipped), *([] if is_whole else [_CUT_SHORT]))
    return {holding.route: holding for holding in walk.fold(sys.maxsize)[0]}, remarks
