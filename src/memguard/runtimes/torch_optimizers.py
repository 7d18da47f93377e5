"""Reading a torch optimizer without running its code, and without importing torch."""

from __future__ import annotations

from typing import Any

from memguard.interpreter.introspect import instance_dict, is_a


def parameters_of(optimizer: object) -> list[Any]:
    """They need not be the model's."""
    groups = instance_dict(optimizer).get("param_groups")
    tables = [group for group in groups if is_a(group, dict)] if type(groups) is list else []
    listed = (dict.get(table, "params") for table in tables)
    return [each for parameters in listed if type(parameters) is list for each in parameters]


def inner_optimizer(optimizer: object) -> object:
    """Fabric and Accelerate hand out wrappers that pass for the optimizer and hold no state."""
    attributes = instance_dict(optimizer)
    return attributes.get("_optimizer", attributes.get("optimizer", optimizer))
