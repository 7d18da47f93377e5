"""Reading built-in containers, and subclasses of them, through the base type's own methods.

A huge container is sampled without touching its other items: touching an object writes to its
page, which copies that page in every forked loader worker.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from memguard.introspect import derives
from memguard.paths import ANY_ITEM, UNNAMED
from memguard.runtimes.base import Edge

_MOST_NAMED_KEYS = 32
_LONGEST_KEY = 40


class Container(NamedTuple):
    length: Callable[[Any], int]
    sample: Callable[[Any, int], tuple[list[Edge], int]]  # edges, and the entries they stand for
    bounded: Callable[[Any], bool] = lambda _: False


def _sequence(base: Any) -> Container:
    def sample(sequence: Any, most: int) -> tuple[list[Edge], int]:
        # An odd stride does not fall into step with entries that alternate.
        stride = 1 if base.__len__(sequence) <= most else -(-base.__len__(sequence) // most) | 1
        items = base.__getitem__(sequence, slice(None, None, stride))
        return [(ANY_ITEM, item) for item in items], len(items)

    return Container(base.__len__, sample)


def _both_ends(view: Any, base: Any, most: int) -> list[Any]:
    if base.__len__(view) <= most:
        return list(base.__iter__(view))
    return [*islice(base.__iter__(view), most // 2), *islice(base.__reversed__(view), most // 2)]


def _sample_dict(mapping: Any, most: int) -> tuple[list[Edge], int]:
    view = dict.items(mapping)
    pairs = _both_ends(view, type(view), most)
    named = len(view) <= _MOST_NAMED_KEYS
    edges = [(_key_step(key) if named else ANY_ITEM, value) for key, value in pairs]
    return edges + [(UNNAMED, key) for key, _ in pairs], len(pairs)


def _key_step(key: object) -> str:
    """Only keys that look like names are spelled out: the others may be data."""
    if type(key) is str and len(key) <= _LONGEST_KEY and key.isidentifier():
        return f"[{key!r}]"
    return ANY_ITEM


def _sample_deque(queue: Any, most: int) -> tuple[list[Edge], int]:
    items = _both_ends(queue, deque, most)
    return [(ANY_ITEM, item) for item in items], len(items)


def _set(base: Any) -> Container:
    def sample(members: Any, most: int) -> tuple[list[Edge], int]:
        items = list(islice(base.__iter__(members), most))
        return [(ANY_ITEM, item) for item in items], len(items)

    return Container(base.__len__, sample)


_maxlen = vars(deque)["maxlen"].__get__
_CONTAINERS: tuple[tuple[type, Container], ...] = (
    (dict, Container(dict.__len__, _sample_dict)),
    (list, _sequence(list)),
    (tuple, _sequence(tuple)),
    (deque, Container(deque.__len__, _sample_deque, lambda queue: _maxlen(queue) is not None)),
    (set, _set(set)),
    (frozenset, _set(frozenset)),
)


def container_for(cls: type) -> Container | None:
    return next((container for base, container in _CONTAINERS if derives(cls, base)), None)
