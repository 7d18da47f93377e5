"""torch's autograd graphs: their size, their age, and whether a backward pass could use them.

Every use of the private ``_raw_saved_*``, ``_saved_*`` and ``_sequence_nr`` is in this file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from memguard.introspect import class_dict, is_a, mro, own_attributes

NODE_BYTES = 470  # heap per node, averaged over the graphs of MLPs and normalisation layers
SEES_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")
_LONGEST_DESCENT = 400
_LARGEST_BOX = 256
_RAW = "_raw_saved_"
_CUSTOM_NODE = torch._C._FunctionBase
_LEAF_NODE = torch._C._functions.AccumulateGrad

_slots_by_type: dict[type, tuple[str, ...]] = {}


class AutogradGraph:
    """The graph that ends in one node."""

    def __init__(self, head: Any) -> None:
        self._head = head

    def age(self) -> int:
        """How many nodes were made between the graph's oldest and its head.

        Going to the oldest parent crosses a whole step in a hop or two, so one step's graph is
        soon at its end. A graph that is not is a chain, and counts from the program's start.
        """
        if not hasattr(type(self._head), "_sequence_nr"):
            return 0
        node = self._head
        for _ in range(_LONGEST_DESCENT):
            parents = [parent for parent in _parents(node) if type(parent) is not _LEAF_NODE]
            if not parents:
                return max(0, _number(self._head) - _number(node))
            node = min(parents, key=_number)
        return _number(self._head)

    def explore(self, seen: dict[int, object], most: int) -> tuple[int, list[object], bool]:
        nodes, held, pending = 0, list[object](), [self._head]
        while pending and nodes < most:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen[id(node)] = node  # a node's Python wrapper is only unique while it is kept
            nodes += 1
            if type(node) is _LEAF_NODE:
                held.append(node.variable)
                continue
            for slot in _slots(node):
                held.extend(_unboxed(_saved(node, slot)))
            if is_a(node, _CUSTOM_NODE):
                held.extend(_unboxed(own_attributes(node).values()))
            pending.extend(_parents(node))
        return (
            nodes * NODE_BYTES,
            held,
            SEES_SAVED_TENSORS and all(id(node) in seen for node in pending),
        )


def is_dead(tensor: Any, known_dead: dict[int, object]) -> bool:
    """Whether every path from the tensor to a leaf crosses a node that backward has freed.

    A backward pass through such a graph can only raise, so cutting it changes no gradient.
    ``known_dead`` carries the nodes already proven from one call to the next.
    """
    visited: dict[int, object] = {}
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if id(node) in visited or id(node) in known_dead:
            continue
        if type(node) is _LEAF_NODE:
            return False
        visited[id(node)] = node
        if not _is_freed(node):
            pending.extend(_parents(node))
    known_dead.update(visited)
    return True


def _is_freed(node: Any) -> bool:
    if is_a(node, _CUSTOM_NODE):
        return False  # its backward may never read what it saved
    for slot in _slots(node):
        if any(True for _ in _saved(node, slot)):
            continue  # unpacking a live slot could re-run a checkpointed forward
        try:
            getattr(node, "_saved_" + slot.removeprefix(_RAW))
        except RuntimeError as error:
            if "second time" in str(error):
                return True
    return False


def _unboxed(values: Iterable[Any]) -> Iterator[object]:
    """A pack hook or a custom function may keep its tensors in a container."""
    for value in values:
        if type(value) is list or type(value) is tuple:
            yield from value[:_LARGEST_BOX]
        elif type(value) is dict and len(value) <= _LARGEST_BOX:
            yield from list(value.values())
        else:
            yield value


def _parents(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def _number(node: Any) -> int:
    return int(node._sequence_nr())


def _slots(node: Any) -> tuple[str, ...]:
    if not SEES_SAVED_TENSORS:
        return ()
    cls = _CUSTOM_NODE if is_a(node, _CUSTOM_NODE) else type(node)
    if cls not in _slots_by_type:
        names = (name for base in mro(cls) for name in class_dict(base))
        _slots_by_type[cls] = tuple(name for name in names if name.startswith(_RAW))
    return _slots_by_type[cls]


def _saved(node: Any, slot: str) -> Iterator[object]:
    """What a slot holds, read without unpacking it."""
    try:
        raw = getattr(node, slot)
    except RuntimeError:  # a list of tensors that backward has freed
        return
    for saved in raw if isinstance(raw, tuple | list) else (raw,):
        if saved is not None and (data := saved.data) is not None:
            yield data
