"""Holders inside libraries, which a program fills by a call and never by their names."""

from __future__ import annotations

import logging
import re
from collections.abc import Set

from memguard.interpreter.introspect import is_a
from memguard.measure.source.live import Trail
from memguard.records.paths import Route

# Registries inside libraries, and the calls by which a program adds to them.
_FILLED_BY = {
    "_forward_hooks": ("register_forward_hook",),
    "_forward_pre_hooks": ("register_forward_pre_hook",),
    "_backward_hooks": ("register_full_backward_hook", "register_backward_hook", "register_hook"),
    "_post_accumulate_grad_hooks": ("register_post_accumulate_grad_hook",),
    "_global_forward_hooks": ("register_module_forward_hook",),
    "_global_forward_pre_hooks": ("register_module_forward_pre_hook",),
    "_gradient_registry": ("custom_gradient",),
    "__warningregistry__": ("warn",),
    "finalize": ("finalize",),
    "param_groups": ("add_param_group",),
    "Gcf": ("figure", "subplots", "subplot_mosaic"),
}
# The same for classes on or below the route. These come first: pruning fills a table of hooks.
_MADE_BY = {
    "itertools.cycle": ("cycle",),
    "torch.PruningContainer": (
        *("ModelPruning", "global_unstructured", "custom_from_mask", "l1_unstructured"),
        *("random_unstructured", "ln_structured", "random_structured"),
    ),
}
_COMPILED = re.compile(r"torch\.compile\((\w+)\)")
_LOGGING_CALLS = ("debug", "info", "warning", "error", "exception", "critical")


def filling_calls(route: Route, trail: Trail, classes: Set[str]) -> list[str]:
    """The functions to look for. ``classes`` are the libraries' on and below the route."""
    words = {word for step in route for word in step.split(".")}
    calls = [call for cls in classes & _MADE_BY.keys() for call in _MADE_BY[cls]]
    calls = calls or [call for name in words & _FILLED_BY.keys() for call in _FILLED_BY[name]]
    if any(is_a(obj, logging.Logger) for objects in trail for obj in objects):
        calls += _LOGGING_CALLS
    if compiled := _COMPILED.fullmatch(route[0]):
        calls.append(compiled[1])
    return calls
