"""Cutting kept tensors off their autograd graphs. Their values stay."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from memguard.fixes.base import Attempt
from memguard.interpreter import turns
from memguard.interpreter.introspect import is_a
from memguard.records.units import counted

_NODES_TRIED = 500
_USABLE = 'that a later backward could use (fix="aggressive" detaches those)'
_SHARED = "that another graph or view refers to"
_HOOKED = "with retain_grad() or a hook"


class Reach(Enum):
    """Which graphs are cut, and what shows it afterwards."""

    UNSEEN = auto()  # dead ones, and a stand-in takes their place
    DEAD = auto()  # those through which a backward pass could do nothing but raise
    ANY = auto()


def detach(
    objects: Iterable[object],
    reach: Reach,
    stored: Iterable[object] = (),
    passing: Iterable[object] = (),
) -> Attempt:
    """Detach the tensors among ``objects``, in place.

    The program also has ``stored`` objects, and ``passing`` ones that the next step replaces.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return Attempt(False, "only torch graphs can be detached")
    from memguard.runtimes import backward, spent

    tensors = _with_graphs(objects, torch)
    if backward.unless_in_backward(()) is None:
        return Attempt(False, "another thread may be running autograd")
    obstacles = _obstacles(
        tensors, reach, _with_graphs(stored, torch), _with_graphs(passing, torch)
    )
    free = [tensor for tensor, obstacle in zip(tensors, obstacles, strict=True) if not obstacle]
    names = list(map(spent.node_name, free))
    turns.share_turn()
    with torch.inference_mode(False):  # under it, detach_() silently does nothing
        for tensor in free:
            if tensor._is_view():  # detach_() refuses a view
                torch._C._swap_tensor_impl(tensor, torch.Tensor.detach(tensor))
            elif reach is not Reach.UNSEEN:
                torch.Tensor.detach_(tensor)
        if reach is Reach.UNSEEN:
            spent.replace_graphs(free, names)
    clauses = [f"detached {counted(len(free), 'tensor')}"] if free else []
    left = Counter(filter(None, obstacles))
    clauses += [f"left alone {counted(n, 'tensor')} {why}" for why, n in left.items()]
    return Attempt(
        bool(free), "; ".join(clauses) or "found no tensor with a graph", left_some=bool(left)
    )


def can_detach(
    objects: Iterable[object], reach: Reach, stored: Iterable[object], passing: Iterable[object]
) -> bool:
    """Whether ``detach`` would cut any, judging a long graph by its newest nodes."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    from memguard.runtimes import backward

    groups = [_with_graphs(each, torch) for each in (objects, stored, passing)]
    is_safe = backward.unless_in_backward(()) is not None
    return is_safe and None in _obstacles(groups[0], reach, groups[1], groups[2], most=_NODES_TRIED)


def _with_graphs(objects: Iterable[object], torch: Any) -> list[Any]:
    from memguard.runtimes.torch_tensors import graph_of

    return [obj for obj in objects if is_a(obj, torch.Tensor) and graph_of(obj)]


def _obstacles(
    tensors: list[Any], reach: Reach, stored: list[Any], passing: list[Any], most: int = sys.maxsize
) -> list[str | None]:
    from memguard.runtimes.autograd import is_dead, usable_inputs

    # Between two tensors of an old step, a gradient may still be had. Nobody asks for one with
    # respect to a loss.
    inputs: dict[int, object] = {}
    reached: dict[int, object] = {}
    if reach is Reach.UNSEEN:
        inputs = {id(node := t.grad_fn): node for t in (*tensors, *stored) if t.dim()}
        reached = (
            usable_inputs((t.grad_fn for t in (*tensors, *stored, *passing)), most)
            if inputs
            else {}
        )
    known_dead: dict[int, object] = {}

    def obstacle(tensor: Any) -> str | None:
        if reach is not Reach.ANY and not is_dead(tensor, known_dead, inputs, most):
            return _USABLE
        if id(tensor.grad_fn) in inputs and id(tensor.grad_fn) in reached:
            return _USABLE
        is_shared = not hasattr(tensor, "_use_count") or tensor._use_count() > 1
        if is_shared and (reach is not Reach.ANY or tensor._is_view()):
            return _SHARED
        if tensor._is_view() and not hasattr(sys.modules["torch"]._C, "_swap_tensor_impl"):
            return _SHARED
        if tensor.retains_grad and (reach is Reach.UNSEEN or tensor._is_view()):
            return _HOOKED
        return _HOOKED if reach is Reach.UNSEEN and tensor._backward_hooks else None

    return list(map(obstacle, tensors))
