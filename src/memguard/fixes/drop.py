"""Dropping references: a container's old entries, or a stale state dict's tensors."""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Sequence
from itertools import islice
from typing import Any

from memguard.fixes.base import Attempt, Protected
from memguard.interpreter.introspect import class_dict, class_module, is_a
from memguard.measure.walk.members import CACHED_FUNCTION
from memguard.records.units import counted

_ORDERED = (list, deque, dict)


def drop_old_entries(
    holders: Sequence[object], keep: float, protected: Protected, bin_: list[object]
) -> Attempt:
    """Remove all but about the newest ``keep`` entries, shared out over the containers.

    Entries go into ``bin_``, so that the caller decides when their finalizers run.
    """
    containers: list[tuple[object, Any]] = [
        (holder, base)
        for holder in holders
        for base in _ORDERED
        if is_a(holder, base) and id(holder) not in protected.objects
    ]
    caches: list[Any] = [holder for holder in holders if type(holder) is CACHED_FUNCTION]
    if caches:
        dropped = sum(cache.cache_info().currsize for cache in caches)
        for cache in caches:
            cache.cache_clear()
        return Attempt(dropped > 0, f"dropped all {counted(dropped, 'cached result')}")
    if not containers:
        return Attempt(False, "only lists, dicts, deques and function caches have old entries")
    total = sum(base.__len__(container) for container, base in containers)
    dropped = 0
    for container, base in containers:
        length = base.__len__(container)
        surplus = length - max(1, round(keep * length / max(1, total)))
        if surplus > 0:
            bin_ += _take_oldest(container, base, surplus)
            dropped += surplus
    if not dropped:
        return Attempt(False, "it has no old entries")
    for holder in holders:
        _refresh_tracking(holder)
    return Attempt(
        True, f"dropped the oldest {counted(dropped, 'entry')} and kept {total - dropped:,}"
    )


def has_old_entries(holder: object) -> bool:
    return type(holder) is CACHED_FUNCTION or any(is_a(holder, base) for base in _ORDERED)


def untrained_parameters(state: dict[Any, Any], trained: Container[int]) -> list[object]:
    keys = (key for key in list(dict.keys(state)) if id(key) not in trained)
    return [key for key in keys if is_a(key, sys.modules["torch"].Tensor)]


def drop_untrained_state(
    states: Iterable[dict[Any, Any]], trained: Container[int], bin_: list[object]
) -> Attempt:
    """Remove a torch optimizer's state for parameters that neither it nor the model has now."""
    dropped = 0
    for state in states:
        for key in untrained_parameters(state, trained):
            bin_.append((key, dict.pop(state, key)))
            dropped += 1
    if not dropped:
        return Attempt(False, "it holds only state that training still uses")
    return Attempt(True, f"dropped the state of {counted(dropped, 'parameter')} no longer trained")


def drop_state_dicts(state_dicts: Iterable[Any], bin_: list[object]) -> Attempt:
    """Empty the dicts, which works wherever they are held, a caller's local included."""
    emptied = entries = 0
    for state_dict in state_dicts:
        taken = _take_oldest(state_dict, dict, dict.__len__(state_dict))
        bin_ += taken
        emptied, entries = emptied + 1, entries + len(taken)
    if not emptied:
        return Attempt(False, "it holds no stale state dict now")
    return Attempt(
        True, f"removed all {counted(entries, 'entry')} of {counted(emptied, 'state dict')}"
    )


def _refresh_tracking(holder: object) -> None:
    """TensorFlow's wrappers keep a copy of the entries, and refuse to save once it differs."""
    cls = type(holder)
    if class_module(cls).startswith("tensorflow.") and "_update_snapshot" in class_dict(cls):
        class_dict(cls)["_update_snapshot"](holder)


def _take_oldest(container: Any, base: type, count: int) -> list[object]:
    """Through the base type's methods: a subclass's own may be user code, or may refuse."""
    if base is list:
        taken: list[object] = list.__getitem__(container, slice(count))
        list.__delitem__(container, slice(count))
        return taken
    if base is deque:
        return [deque.popleft(container) for _ in range(count)]
    if is_a(container, OrderedDict):
        return [OrderedDict.popitem(container, last=False) for _ in range(count)]
    return [
        (key, dict.pop(container, key)) for key in list(islice(dict.__iter__(container), count))
    ]
