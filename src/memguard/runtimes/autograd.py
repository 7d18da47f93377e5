"""torch's autograd graphs: their size, their age, and whether a backward pass could use them.

Every use of the private ``_raw_saved_*``, ``_saved_*`` and ``_sequence_nr`` is in this file.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, starmap
from operator import attrgetter, is_not
from typing import Any

import torch

from memguard.interpreter.introspect import class_dict, is_a, mro, own_attributes
from memguard.runtimes.backward import unless_in_backward
from memguard.runtimes.spent import is_spent

NODE_BYTES = 470  # heap per node, averaged over the graphs of MLPs and normalisation layers
SEES_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")
_LONGEST_DESCENT = 400
_LONGEST_DETOUR = 32
_LONGEST_SEARCH = 12_000  # nodes: more than one step of the largest models makes
_LARGEST_BOX = 256
_RAW = "_raw_saved_"
_CUSTOM_NODE = torch._C._FunctionBase
_LEAF_NODE = torch._C._functions.AccumulateGrad
_DATA = attrgetter("data")
_is_something = partial(is_not, None)

_slots_by_type: dict[type, tuple[str, ...]] = {}
_single_slots: dict[tuple[type, str], bool] = {}


class AutogradGraph:
    """The graph that ends in one node."""

    def __init__(self, head: Any) -> None:
        self._head = head

    def age(self, *, thorough: bool = False) -> int:
        """How many nodes were made between the graph's oldest and its head.

        Going to the oldest parent crosses a whole step in a hop or two, so one step's graph is
        soon at its end. A graph that is not is a chain, and counts from the program's start. The
        oldest parent may be a side branch, so others get a turn. A recurrent layer's leads to its
        input, and the way to the step before is through every node of this one.
        """
        if not hasattr(type(self._head), "_sequence_nr"):
            return 0
        head = oldest = _number(self._head)
        nodes, pending, hops, detour = {head: self._head}, [head], 0, 0
        while pending and (thorough or detour < _LONGEST_DETOUR):
            number = heapq.heappop(pending)
            hops, detour = (hops + 1, 0) if number < oldest else (hops, detour + 1)
            oldest = min(oldest, number)
            if hops >= _LONGEST_DESCENT or len(nodes) >= _LONGEST_SEARCH:
                return head
            for parent in _parents(nodes[number]):
                if type(parent) is not _LEAF_NODE and (older := _number(parent)) not in nodes:
                    nodes[older] = parent
                    heapq.heappush(pending, older)
        return head - oldest

    def explore(self, seen: dict[int, object], most: int) -> tuple[int, list[object], bool]:
        nodes, held, pending = list[Any](), list[object](), [self._head]
        while pending and len(nodes) < most:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen[id(node)] = node  # a node's Python wrapper is only unique while it is kept
            nodes.append(node)
            if type(node) is _LEAF_NODE:
                held.append(node.variable)
                continue
            if is_a(node, _CUSTOM_NODE):
                held.extend(_unboxed(own_attributes(node).values()))
            pending.extend(_parents(node))  # no backward changes these
        saved = _saved([(node, slot) for node in nodes for slot in _slots(node)])
        held.extend(_unboxed(saved or ()))
        is_whole = SEES_SAVED_TENSORS and saved is not None
        return len(nodes) * NODE_BYTES, held, is_whole and all(id(n) in seen for n in pending)


def is_dead(tensor: Any, known_dead: dict[int, object], inputs: Container[int], most: int) -> bool:
    """Whether every path from the tensor to a leaf crosses a node that backward has freed.

    A backward pass through such a graph can only raise, so cutting it changes no gradient.
    ``known_dead`` carries the nodes already proven from one call to the next. The nodes whose ids
    are in ``inputs`` count as leaves. It looks at ``most`` nodes.
    """
    visited: dict[int, object] = {}
    pending = [tensor.grad_fn]
    while pending and len(visited) < most:
        node = pending.pop()
        if id(node) in visited or id(node) in known_dead:
            continue
        visited[id(node)] = node
        if not _is_freed(node):
            parents = _parents(node)
            if any(type(parent) is _LEAF_NODE or id(parent) in inputs for parent in parents):
                return False
            pending += parents
    known_dead.update(visited)
    return True


def usable_inputs(heads: Iterable[Any], most: int) -> dict[int, object]:
    """By id, the nodes that a backward pass from any of these nodes could still get to."""
    reached: dict[int, object] = {}
    pending = list(heads)
    while pending and len(reached) < most:
        if not _is_freed(node := pending.pop()):
            new = {id(parent): parent for parent in _parents(node) if id(parent) not in reached}
            reached |= new
            pending += new.values()
    return reached


def _is_freed(node: Any) -> bool:
    if is_a(node, _CUSTOM_NODE):
        return is_spent(node)  # any other one's backward may never read what it saved
    for slot in _slots(node):
        if _saved([(node, slot)]) != []:
            continue  # unpacking a live slot could re-run a checkpointed forward
        try:
            unless_in_backward(map(getattr, [node], ["_saved_" + slot.removeprefix(_RAW)]))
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


def _saved(places: list[tuple[Any, str]]) -> list[object] | None:
    """What these slots of these nodes hold, without unpacking it. None if it cannot be read now.

    A slot's wrapper points into its node, so it must be gone before a backward can start.
    """
    singles, reads = [], []
    for place in places:
        with suppress(RuntimeError):  # a list of tensors that backward has freed
            if (holds_one := _holds_one(*place)) is None:
                return None
            if holds_one:
                singles.append(place)
            else:
                reads.append(_data(chain.from_iterable(starmap(getattr, [place]))))
    if singles:
        reads.append(_data(starmap(getattr, singles)))
    if any(read is None for read in reads):
        return None
    return [tensor for read in reads for tensor in read or ()]


def _data(slots: Iterable[Any]) -> list[object] | None:
    return unless_in_backward(filter(_is_something, map(_DATA, filter(_is_something, slots))))


def _holds_one(node: Any, slot: str) -> bool | None:
    """As opposed to a list of tensors."""
    if is_a(node, _CUSTOM_NODE):
        return False
    key = type(node), slot
    if key not in _single_slots:
        for kind in unless_in_backward(map(type, map(getattr, [node], [slot]))) or ():
            _single_slots[key] = kind not in (tuple, list)
    return _single_slots.get(key)
