"""Reading built-in containers, and subclasses of them, through the base type's own methods.

A huge container is sampled without touching most of its items: touching an object writes to its
page, which copies that page in every forked loader worker.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from memguard.interpreter.introspect import class_module, class_name, derives
from memguard.records.paths import ANY_ITEM, UNNAMED
from memguard.runtimes.base import Container, Edge, runs_for, stride_for

_MOST_NAMED_KEYS = 32
_LONGEST_KEY = 40
_FEWEST_INDICES = 8
_INDICES_READ = 256
_MOST_SAMPLES = 10**8
_LONGEST_SEARCHED = 2**17
_REACH = 32  # times the sample
_LONGEST_REACH = 8192
_LONG_TEXT = 256

_Sample = tuple[list[Edge], int]
_Take = Callable[[Any, Any, int], list[Any]]  # a container, its base type, and how many entries


def _sequence(base: Any) -> Container:
    def sample(take: _Take, sequence: Any, most: int) -> _Sample:
        length = base.__len__(sequence)
        items = take(sequence, base, most)
        read = len(items)
        if read < length <= _LONGEST_SEARCHED and sum(item is None for item in items) > read / 2:
            # A preallocated buffer, whose few entries a sample would mostly step over.
            filled = [item for item in base.__iter__(sequence) if item is not None]
            items = take(filled, list, most)
            read = length * len(items) // len(filled) if filled else length
        return [(ANY_ITEM, item) for item in items], read

    return Container(base.__len__, partial(sample, _by_stride), spread=partial(sample, _in_runs))


def _by_stride(sequence: Any, base: Any, most: int) -> list[Any]:
    stride = stride_for(base.__len__(sequence), most)
    return list(base.__getitem__(sequence, slice(None, None, stride)))


def _in_runs(sequence: Any, base: Any, most: int) -> list[Any]:
    runs = runs_for(base.__len__(sequence), most)
    return [item for run in runs for item in base.__getitem__(sequence, run)]


def _first(most: int, iterate: Callable[[Any], Iterator[Any]], container: Any) -> list[Any]:
    """Makes the iterator and drains it in one native call, so no other thread runs in between."""
    try:
        return list(islice(chain.from_iterable(map(iterate, (container,))), most))
    except RuntimeError:  # without a GIL, one does and changes the container
        return []


def _both_ends(view: Any, base: Any, most: int) -> list[Any]:
    if base.__len__(view) <= most:
        return _first(most, base.__iter__, view)
    return _first(most // 2, base.__iter__, view) + _first(most // 2, base.__reversed__, view)


def _near_both_ends(view: Any, base: Any, most: int) -> list[Any]:
    """The very last entries size a container badly, since the program's variables still hold them.

    Small objects share their pages and are cheap to pass over, but long texts are not.
    """
    ends = _both_ends(view, base, 2)
    parts = ends if base is deque else chain.from_iterable(ends)
    if any((type(each) is str or type(each) is bytes) and len(each) > _LONG_TEXT for each in parts):
        return _both_ends(view, base, most)
    reach = max(most, min(_REACH * most, _LONGEST_REACH))
    return _in_runs(_both_ends(view, base, reach), list, most)


def _sample_dict(mapping: Any, most: int, take: _Take = _both_ends) -> _Sample:
    view = dict.items(mapping)
    pairs = list(view) if len(view) <= most else take(view, type(view), most)
    if len(view) > _MOST_NAMED_KEYS:
        edges = [(ANY_ITEM, value) for _, value in pairs]
    else:
        edges = [(_key_step(key), value) for key, value in pairs]
    return edges + [(UNNAMED, key) for key, _ in pairs], len(pairs)


def _index_range(mapping: Any) -> int | None:
    """About how many samples a dataset has, if the keys are its indices in a sampler's order.

    Step numbers come in order, and ids, hashes and seeds are far larger.
    """
    if dict.__len__(mapping) < _FEWEST_INDICES or not _is_index(*_first(1, dict.__iter__, mapping)):
        return None
    view = dict.keys(mapping)
    keys = _both_ends(view, type(view), _INDICES_READ)
    if not all(map(_is_index, keys)):
        return None
    numbers = list(map(int, keys))
    descents = sum(a > b for a, b in pairwise(numbers))
    if descents < len(numbers) // 4 or not 0 <= min(numbers) <= max(numbers) < _MOST_SAMPLES:
        return None
    half = len(numbers) // 2
    if min(numbers[half:]) >= max(numbers[:half]):  # shuffled within each epoch, and still new
        return None
    return max(len(view), max(numbers) + 1)


def _is_index(key: object = None) -> bool:
    kind = type(key)
    return kind is int or (class_module(kind) == "numpy" and "int" in class_name(kind))


def _key_step(key: object) -> str:
    """Only keys that look like names are spelled out: the others may be data."""
    if type(key) is str and len(key) <= _LONGEST_KEY and key.isidentifier():
        return f"[{key!r}]"
    return ANY_ITEM


def _sample_deque(queue: Any, most: int, take: _Take = _both_ends) -> _Sample:
    items = take(queue, deque, most)
    return [(ANY_ITEM, item) for item in items], len(items)


def _set(base: Any) -> Container:
    def sample(members: Any, most: int) -> _Sample:
        items = _first(most, base.__iter__, members)
        return [(ANY_ITEM, item) for item in items], len(items)

    return Container(base.__len__, sample)


_maxlen = vars(deque)["maxlen"].__get__
DICT = Container(
    dict.__len__,
    _sample_dict,
    indices=_index_range,
    spread=partial(_sample_dict, take=_near_both_ends),
)
_DEQUE = Container(
    deque.__len__, _sample_deque, _maxlen, spread=partial(_sample_deque, take=_near_both_ends)
)
_CONTAINERS: tuple[tuple[type, Container], ...] = (
    (dict, DICT),
    (list, _sequence(list)),
    (tuple, _sequence(tuple)),
    (deque, _DEQUE),
    (set, _set(set)),
    (frozenset, _set(frozenset)),
)


def newest(container: Any, most: int) -> list[Any]:
    """The last entries, last first. None of a container that keeps no order."""
    if derives(type(container), dict):
        view = dict.values(container)
        return _first(most, reversed, view)
    bases = (base for base in (list, deque) if derives(type(container), base))
    return next((_first(most, base.__reversed__, container) for base in bases), [])


def container_for(cls: type) -> Container | None:
    return next((container for base, container in _CONTAINERS if derives(cls, base)), None)
