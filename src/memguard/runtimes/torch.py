"""torch modules, optimizers and compiled code."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_
from typing import Any, cast

import torch
from torch.utils import data

from memguard.interpreter.introspect import (
    class_name,
    derives,
    instance_dict,
    instance_dicts,
    is_a,
    own_attributes,
    values_of,
)
from memguard.records.paths import UNNAMED
from memguard.runtimes import torch_devices, torch_tensors
from memguard.runtimes.base import (
    INERT,
    DeviceReader,
    Edge,
    Part,
    PinnedMemory,
    Reader,
    Role,
    Runtime,
    holds_nothing,
)
from memguard.runtimes.torch_optimizers import parameters_of

_REGISTRIES = {"_parameters": Role.PARAMETER, "_buffers": Role.BUFFER, "_modules": Role.MODULE}


def _module_members(module: Any) -> list[Edge]:
    edges: list[Edge] = []
    for name, member in own_attributes(module).items():
        if holds_nothing(member) or type(name) is not str:
            continue
        if name not in _REGISTRIES:
            edges.append(("." + name, member))
            continue
        for key, entry in list(dict.items(_table(member))):
            if type(key) is str:
                edges.append((f"[{key}]" if key.isdigit() else "." + key, entry))
    return edges


def _module_state(modules: list[Any]) -> Iterator[Part]:
    attributes = instance_dicts(modules)
    for name, role in _REGISTRIES.items():
        registries = map(dict.get, attributes, repeat(name))
        tables = [each if type(each) is dict else _table(each) for each in registries]
        entries = list(chain.from_iterable(map(dict.items, tables)))
        names = [key for key, entry in entries if type(key) is str and entry is not None]
        yield Part(role, values_of(tables), names)
    yield Part(Role.MODULE, list(map(dict.get, attributes, repeat("_actual_script_module"))))


def _optimizer_state(optimizers: list[Any]) -> Iterator[Part]:
    states = [state for optimizer in optimizers for state in _states_in_use(optimizer)]
    tables = [state for state in states if type(state) is dict or is_a(state, dict)]
    values = values_of(tables)
    is_plain = _all_are(dict, tables) and _all_are(torch.Tensor, values)
    yield Part(Role.OPTIMIZER, values, shells=tables if is_plain else ())


def _states_in_use(optimizer: Any) -> Iterable[Any]:
    """The state of a parameter that has been replaced stays behind, and is no part of training."""
    pairs = list(dict.items(_table(instance_dict(optimizer).get("state"))))
    trained = set(map(id, parameters_of(optimizer)))
    return [state for key, state in pairs if id(key) in trained or not is_a(key, torch.Tensor)]


def _all_are(cls: type, objects: list[Any]) -> bool:
    return all(map(is_, map(type, objects), repeat(cls)))


def _table(registry: Any) -> dict[Any, Any]:
    """To be read with ``dict``'s own methods, since it may be of a subclass."""
    if is_a(registry, dict):
        return cast(dict[Any, Any], registry)
    # A scripted module's registries are views of the native module.
    if class_name(type(registry)) == "OrderedModuleDict":
        return _table(instance_dict(registry).get("_python_modules"))
    native: Any = instance_dict(registry).get("_c")
    if is_a(native, torch._C.ParameterDict) or is_a(native, torch._C.BufferDict):
        return dict(native.items())
    return {}


def _node_members(node: Any) -> Iterator[Edge]:
    yield UNNAMED, instance_dict(node)


@dataclass(frozen=True)
class _Compiled:
    """Stands in for dynamo's cache, which hangs on code objects."""

    variants: int


_METRIC = Reader(members=_module_members, state=_module_state, metric=True)
_READERS = (
    (torch.nn.Module, Reader(members=_module_members, state=_module_state, model=True)),
    (torch.optim.Optimizer, Reader(state=_optimizer_state, model=True, trains=parameters_of)),
    *((cls, Reader(feeds=True)) for cls in (data.Dataset, data.DataLoader, data.Sampler)),
    (torch._C._FunctionBase, Reader(members=_node_members, native=True)),
    (_Compiled, Reader(traces=lambda compiled: int(compiled.variants))),
    *((cls, INERT) for cls in (torch.device, torch.dtype, torch.Generator, torch.Size)),
)


class Torch(Runtime):
    def reader(self, cls: type) -> Reader | None:
        if derives(cls, torch.Tensor):
            return torch_tensors.reader_for(cls)
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
        if metric is not None and derives(cls, metric):
            return _METRIC
        return next((reader for base, reader in _READERS if derives(cls, base)), None)

    def natively_held(self) -> tuple[type, ...]:
        return torch.Tensor, torch.nn.Parameter

    def reading(self) -> AbstractContextManager[object]:
        torch_tensors.note_pinned(torch_devices.pinned_memory().in_use)
        context: AbstractContextManager[object] = torch._C.DisableTorchFunction()
        return context

    def device_readers(self) -> Iterator[DeviceReader]:
        return torch_devices.readers()

    def pinned_memory(self) -> PinnedMemory:
        return torch_devices.pinned_memory()

    def compiled(self) -> Iterable[Edge]:
        frames = sys.modules.get("torch._dynamo.convert_frame")
        cache_of = getattr(
            sys.modules.get("torch._dynamo.eval_frame"), "_debug_get_cache_entry_list", None
        )
        seen = getattr(getattr(frames, "input_codes", None), "seen", ())
        if cache_of is None:
            return
        for code in filter(None, [reference() for reference in list(seen)]):
            yield f"torch.compile({code.co_name})", _Compiled(len(cache_of(code)))

    def release_cache(self) -> None:
        torch_devices.release_cache()


RUNTIME = Torch()
