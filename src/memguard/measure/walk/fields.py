"""Which fields of a container's records hold their bytes, and which their graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from memguard.interpreter.introspect import is_a
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.resolve import Resolver
from memguard.measure.walk.walker import Walk
from memguard.records.observations import Fields, Holding
from memguard.records.paths import ANY_ITEM, UNNAMED, Route
from memguard.runtimes.base import SCALARS, Edge

_RECORDS = 6  # that are read
_MOST_FIELDS = 32  # a longer sequence is no record
_OBJECTS = 4000  # for all of them
_SAMPLE = 32
_DEEPEST = 3
_NEARLY_ALL = 0.8


def fields_in(resolver: Resolver, containers: Sequence[object]) -> Fields:
    entries = {
        id(entry): entry
        for container in containers
        for step, entry in resolver.edges(container, _RECORDS)
        if step.startswith("[")
    }
    return _Sizer(resolver, containers).fields_of(list(entries.values())[:_RECORDS])


class _Sizer:
    def __init__(self, resolver: Resolver, containers: Sequence[object]) -> None:
        self._roots, self._catalogue = resolver.roots, resolver.catalogue
        self._above = list(containers)  # a field may point back at these
        self._objects_left = _OBJECTS

    def fields_of(self, records: Sequence[object]) -> Fields:
        steps: Route = ()
        share, with_graphs = 1.0, tuple[str, ...]()
        while len(steps) < _DEEPEST and len(columns := self._columns(records)) > 1:
            self._above += records
            sizes = {step: self._size(step, values) for step, values in columns.items()}
            if self._objects_left <= 0:
                break
            if not steps:
                graphs = tuple(step for step in sizes if sizes[step].graph_size)
                with_graphs = graphs if all(map(_is_spelled, graphs)) else ()
            step = max(sizes, key=lambda each: sizes[each].size)
            part = share * sizes[step].size / max(1, sum(each.size for each in sizes.values()))
            if part < _NEARLY_ALL or not _is_spelled(step):
                break
            steps, share = (*steps, step), part
            records = list(filter(self._is_plain, columns[step]))
        return Fields(steps, share if steps else 0, with_graphs)

    def _columns(self, records: Sequence[object]) -> dict[str, list[object]]:
        columns: dict[str, list[object]] = defaultdict(list)
        for record in records:
            for step, value in self._fields(record):
                columns[step].append(value)
        return columns

    def _fields(self, record: object) -> list[Edge]:
        """A walk gives all items of a tuple one step, and here each has its index."""
        layout = self._catalogue.of(record)
        is_long = layout.container and layout.container.length(record) > _MOST_FIELDS
        if is_long or layout.reader.array or layout.reader.model:
            return []
        is_sequence = is_a(record, tuple) or is_a(record, list)
        edges = layout.edges(record, _MOST_FIELDS)
        items = [value for step, value in edges if is_sequence and step == ANY_ITEM]
        named = (edge for edge in edges if not (is_sequence and edge[0] == ANY_ITEM))
        fields: dict[int, Edge] = {}  # a named tuple has two names for each
        for step, value in (*named, *((f"[{n}]", item) for n, item in enumerate(items))):
            if step != UNNAMED or not is_a(value, str):  # which is a key
                fields.setdefault(id(value), (step, value))
        return list(fields.values())

    def _size(self, step: str, values: list[object]) -> Holding:
        """In a walk of its own, since dropping a field frees nothing that another one shares.

        The first value only takes what all of them refer to, such as a dataset.
        """
        nothing = Holding((step,), 0)
        if all(id(type(value)) in SCALARS for value in values):
            return nothing
        walk = Walk(self._catalogue, self._live)
        walk.seen.update((id(obj), obj) for obj in self._above)
        walk.run([(f"first {step}", values[0])], self._objects_left, _SAMPLE)
        walk.run([(step, value) for value in values[1:]], self._objects_left, _SAMPLE)
        self._objects_left -= walk.objects
        return next((each for each in walk.fold(_OBJECTS)[0] if each.route == (step,)), nothing)

    def _is_plain(self, obj: object) -> bool:
        """What a library's object is made of is not the user's to change."""
        layout = self._catalogue.of(obj)
        return bool(layout.user or layout.container)

    @cached_property
    def _live(self) -> LiveState:
        return LiveState(self._roots.subject, self._catalogue)


def _is_spelled(step: str) -> bool:
    return step not in (ANY_ITEM, UNNAMED) and not step.startswith(("._", ".<"))
