"""A stand-in for an autograd graph that ``backward`` has used up.

The tensor still requires a gradient, is no leaf, and prints as before. Gradients with respect to
it work, and a backward pass through it raises as it would have. Only the old nodes are gone.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from memguard.interpreter.introspect import class_dict, class_name

_MARK = "_memguard_spent"
_USED_UP = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed)."
)


def is_spent(node: object) -> bool:
    return _MARK in class_dict(type(node))


def replace_graphs(tensors: list[Any], names: list[str]) -> None:
    """Give detached tensors the stand-in, in place. ``names`` are those of their old nodes."""
    by_name: dict[str, list[Any]] = {}
    for tensor, name in zip(tensors, names, strict=True):
        by_name.setdefault(name, []).append(tensor)
    with torch.enable_grad(), torch._C._DisableTorchDispatch():
        source = torch.empty(0, device="cpu", requires_grad=True)
        for name, alike in by_name.items():
            _function(name).apply(source, alike)


def node_name(tensor: Any) -> str:
    return class_name(type(tensor.grad_fn))


@cache
def _function(name: str) -> Any:
    class Spent(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, source: Any, tensors: list[Any]) -> tuple[Any, ...]:
            """What a function returns gets its node, without a copy, unless it was an input."""
            context.set_materialize_grads(False)
            return tuple(tensors)

        @staticmethod
        def backward(context: Any, *gradients: Any) -> None:
            raise RuntimeError(_USED_UP)

    Spent._backward_cls.__name__ = name
    setattr(Spent._backward_cls, _MARK, True)
    return Spent
