"""Finding the modules that an optimizer trains, without running their code."""

from __future__ import annotations

import sys
import threading
from typing import Any

from memguard.interpreter.introspect import instance_dict, is_a
from memguard.measure.user_code import is_user_class
from memguard.measure.walk.roots import visible_variables
from memguard.measure.walk.tracked import instances_of
from memguard.runtimes.torch_optimizers import parameters_of


def models_of(optimizer: object) -> list[Any]:
    """The fewest outermost modules that hold its parameters, the one with the most first."""
    wanted, modules = set(map(id, parameters_of(optimizer))), _modules_in_variables()
    if not any(wanted <= parameters_below(module) for module in modules):
        modules = instances_of(sys.modules["torch"].nn.Module)  # which takes a tenth of a second
    inner = {id(child) for module in modules for child in _members(module, "_modules").values()}
    held = [(parameters_below(m) & wanted, m) for m in modules if id(m) not in inner]
    models = []
    for parameters, module in sorted(held, key=lambda pair: -len(pair[0])):
        if parameters & wanted:
            models.append(_unwrapped(module))
            wanted -= parameters
    return models


def _modules_in_variables() -> list[Any]:
    module = sys.modules["torch"].nn.Module
    found = (value for _, value in visible_variables(threading.get_ident()) if is_a(value, module))
    return list({id(each): each for each in found}.values())


def _members(module: object, table: str) -> dict[str, Any]:
    members = instance_dict(module).get(table)
    if not issubclass(type(members), dict):  # TorchScript's, or not yet made
        return {}
    return {name: each for name, each in list(dict.items(members)) if each is not None}  # type: ignore[arg-type]


def parameters_below(module: object) -> set[int]:
    found, seen, waiting = set[int](), set[int](), [module]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            found.update(map(id, _members(each, "_parameters").values()))
            waiting += _members(each, "_modules").values()
    return found


def _unwrapped(module: object) -> object:
    """Inside a library's modules that add nothing to one other, as DDP and ``compile`` make."""
    children = _members(module, "_modules")
    is_list = any(name.isdigit() for name in children)
    if is_list or is_user_class(type(module)) or _members(module, "_parameters"):
        return module
    inner = {
        id(each) for child in children.values() for each in _members(child, "_modules").values()
    }
    outer = {id(child): child for child in children.values() if id(child) not in inner}
    return _unwrapped(*outer.values()) if len(outer) == 1 else module
