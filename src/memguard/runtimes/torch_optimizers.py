"""Reading a torch optimizer without running its code, and without importing torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from memguard.interpreter.introspect import instance_dict, is_a

# Tensors of a parameter's size that each of these settings brings with it.
_STATE = {"betas": 2, "rho": 2, "amsgrad": 1, "momentum": 1, "alpha": 1, "centered": 1}


def parameters_of(optimizer: object) -> list[Any]:
    """They need not be the model's."""
    groups = instance_dict(optimizer).get("param_groups")
    tables = [group for group in groups if is_a(group, dict)] if type(groups) is list else []
    listed = (dict.get(table, "params") for table in tables)
    return [each for parameters in listed if type(parameters) is list for each in parameters]


def trainable(parameters: list[Any]) -> list[Any]:
    """Those of torch's that are not frozen, and all of any other library's."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is None:
        return parameters
    wants_gradient = tensor.__mro__[1].requires_grad.__get__
    return [each for each in parameters if not is_a(each, tensor) or wants_gradient(each)]


def state_per_parameter(optimizer: object, size: Callable[[Iterable[object]], int]) -> float:
    """As a multiple of its size: by the state of the first, or before that by the settings."""
    states, settings = (instance_dict(optimizer).get(name) for name in ("state", "defaults"))
    pairs = list(dict.items(states)) if isinstance(states, dict) else []
    if pairs[1:] and is_a(pairs[0][1], dict):  # the last may be half made
        return size(dict.values(pairs[0][1])) / max(1, size([pairs[0][0]]))
    chosen = dict.items(settings) if isinstance(settings, dict) else ()
    return sum(
        _STATE.get(name, 0)
        for name, value in chosen
        if type(value) is tuple or value is True or (type(value) is float and value > 0)
    )


def inner_optimizer(optimizer: object) -> object:
    """Fabric and Accelerate hand out wrappers that pass for the optimizer and hold no state."""
    attributes = instance_dict(optimizer)
    return attributes.get("_optimizer", attributes.get("optimizer", optimizer))
