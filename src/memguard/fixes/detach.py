"""Cutting kept tensors off their autograd graphs. Their values stay."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from memguard.fixes.base import Attempt
from memguard.introspect import is_a
from memguard.units import counted


def detach(objects: Iterable[object], *, only_dead: bool) -> Attempt:
    """Detach the tensors among ``objects``, in place.

    With ``only_dead``, only those through which a backward pass could do nothing but raise.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return Attempt(False, "only torch graphs can be detached")
    from memguard.runtimes.autograd import is_dead

    tensors: list[Any] = [obj for obj in objects if is_a(obj, torch.Tensor)]
    left: Counter[str] = Counter()
    known_dead: dict[int, object] = {}
    detached = 0
    with torch.inference_mode(False):  # under it, detach_() silently does nothing
        for tensor in tensors:
            if tensor.grad_fn is None:
                continue
            shared = not hasattr(tensor, "_use_count") or tensor._use_count() > 1
            if only_dead and not is_dead(tensor, known_dead):
                left['that a later backward could use (fix="aggressive" detaches those)'] += 1
            elif shared and (only_dead or tensor._is_view()):
                left["that another graph or view refers to"] += 1
            else:
                _cut(tensor, torch)
                detached += 1
    clauses = [f"detached {counted(detached, 'tensor')}"] if detached else []
    clauses += [f"left alone {counted(n, 'tensor')} {why}" for why, n in left.items()]
    return Attempt(detached > 0, "; ".join(clauses) or "found no tensor with a graph")


def _cut(tensor: Any, torch: Any) -> None:
    if not tensor._is_view():
        torch.Tensor.detach_(tensor)
    elif hasattr(torch._C, "_swap_tensor_impl"):  # detach_() refuses a view
        torch._C._swap_tensor_impl(tensor, torch.Tensor.detach(tensor))
