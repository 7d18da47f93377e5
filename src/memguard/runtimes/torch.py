"""torch tensors, modules, optimizers, compiled code and device allocators."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from memguard.introspect import class_dict, derives, instance_dict, is_a, mro
from memguard.paths import UNNAMED
from memguard.records import HOST
from memguard.runtimes.autograd import AutogradGraph
from memguard.runtimes.base import INERT, Array, Block, DeviceCounters, Edge, Reader, Role, Runtime
from memguard.runtimes.mapped import DISK, is_mapped

_CUDA_BLOCK = 512  # the caching allocator rounds every request up to this
_REGISTRIES = ("_parameters", "_buffers", "_modules")

# Read through the base class, since a subclass may redefine any of them.
_BASE = torch.Tensor.__mro__[1]
_storage = _BASE.untyped_storage
_size = _BASE.size
_is_cpu = _BASE.is_cpu.__get__
_is_leaf = _BASE.is_leaf.__get__
_layout = _BASE.layout.__get__
_grad = _BASE.grad.__get__
_grad_fn = _BASE.grad_fn.__get__


def _blocks(tensor: Any) -> Iterable[Block]:
    try:
        storage = _storage(tensor)
        address, size = storage.data_ptr(), storage.nbytes()
    except (RuntimeError, ValueError):  # sparse, mkldnn, or a wrapper around other tensors
        return _inner_blocks(tensor)
    if not address:  # meta, empty, or a wrapper again
        return _inner_blocks(tensor)
    if _is_cpu(tensor):
        return ((address, DISK if is_mapped(address) else HOST, size),)
    if storage.device.type == "cuda":
        size += -size % _CUDA_BLOCK
    return ((address, str(storage.device), size),)


def _inner_blocks(tensor: Any) -> list[Block]:
    layout = _layout(tensor)
    if layout is torch.sparse_coo:
        parts = [_BASE._indices(tensor), _BASE._values(tensor)]
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [_BASE.crow_indices(tensor), _BASE.col_indices(tensor), _BASE.values(tensor)]
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [_BASE.ccol_indices(tensor), _BASE.row_indices(tensor), _BASE.values(tensor)]
    else:
        parts = _wrapped(tensor)
    return [block for part in parts for block in _blocks(part)]


def _wrapped(tensor: Any) -> list[Any]:
    """The plain tensors inside a wrapper such as DTensor, whose own storage has the global size.

    ``__tensor_flatten__`` would name them, but on a user's subclass it is user code.
    """
    slots = [
        member
        for cls in mro(type(tensor))
        for member in class_dict(cls).values()
        if type(member) is type(slice.start)
    ]
    values = list(instance_dict(tensor).values())
    for slot in slots:
        try:
            values.append(slot.__get__(tensor))
        except AttributeError:
            continue
    return [value for value in values if is_a(value, torch.Tensor) and value is not tensor]


def _shape(tensor: Any) -> tuple[int, ...]:
    try:
        return tuple(size if type(size) is int else -1 for size in _size(tensor))
    except RuntimeError:  # nested tensors have none
        return ()


def _sharers(tensor: Any) -> int:
    try:
        return max(1, int(torch._C._storage_Use_Count(_storage(tensor)._cdata)) - 1)
    except (AttributeError, RuntimeError, ValueError):
        return 1


def _graph(tensor: Any) -> AutogradGraph | None:
    try:
        head = _grad_fn(tensor)
    except RuntimeError:  # a view made under no_grad, whose base was then edited
        return None
    return None if head is None else AutogradGraph(head)


def _gradient(tensor: Any) -> object:
    return _grad(tensor) if _is_leaf(tensor) else None  # reading a non-leaf's warns


def _module_members(module: Any) -> Iterator[Edge]:
    attributes = instance_dict(module).copy()
    for registry in _REGISTRIES:
        for name, member in _entries(attributes.pop(registry, None)):
            yield f"[{name}]" if name.isdigit() else f".{name}", member
    for name, member in attributes.items():
        if type(name) is str:
            yield f".{name}", member


def _module_state(module: Any) -> Iterator[tuple[Role, str, object]]:
    attributes = instance_dict(module)
    for registry, role in zip(_REGISTRIES, (Role.PARAMETER, Role.BUFFER, Role.MODULE), strict=True):
        for name, member in _entries(attributes.get(registry)):
            yield role, name, member


def _optimizer_state(optimizer: Any) -> Iterator[tuple[Role, str, object]]:
    attributes = instance_dict(optimizer)
    for _, group in _entries(attributes.get("state"), named=False):
        for name, value in _entries(group):
            if is_a(value, torch.Tensor):
                yield Role.OPTIMIZER, name, value


def _entries(registry: Any, *, named: bool = True) -> list[tuple[Any, object]]:
    if not is_a(registry, dict):
        return []
    return [pair for pair in list(dict.items(registry)) if not named or type(pair[0]) is str]


def _node_members(node: Any) -> Iterator[Edge]:
    yield UNNAMED, instance_dict(node)


@dataclass(frozen=True)
class _Compiled:
    """Stands in for dynamo's cache, which hangs on code objects."""

    variants: int


_TENSOR = Reader(
    array=Array(
        _blocks,
        _shape,
        overhead=420,
        visible=lambda tensor: int(_BASE.numel(tensor) * _BASE.element_size(tensor)),
        sharers=_sharers,
        graph=_graph,
        gradient=_gradient,
    )
)
_METRIC = Reader(members=_module_members, state=_module_state, metric=True)
_READERS = (
    (torch.Tensor, _TENSOR),
    (torch.nn.Module, Reader(members=_module_members, state=_module_state, model=True)),
    (torch.optim.Optimizer, Reader(state=_optimizer_state, model=True)),
    (torch._C._FunctionBase, Reader(members=_node_members, native=True)),
    (_Compiled, Reader(traces=lambda compiled: int(compiled.variants))),
    *((cls, INERT) for cls in (torch.device, torch.dtype, torch.Generator, torch.Size)),
)


class Torch(Runtime):
    def reader(self, cls: type) -> Reader | None:
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
        if metric is not None and derives(cls, metric):
            return _METRIC
        return next((reader for base, reader in _READERS if derives(cls, base)), None)

    def reading(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch._C.DisableTorchFunction()
        return context

    def devices(self) -> Mapping[str, DeviceCounters]:
        counters = {}
        for kind, backend in _started_backends():
            for index in range(backend.device_count()):
                stats = backend.memory_stats(index)
                # A device with nothing ever reserved has no context, and must not be given one.
                if stats.get("reserved_bytes.all.peak"):
                    counters[f"{kind}:{index}"] = DeviceCounters(
                        stats["allocated_bytes.all.current"],
                        stats["reserved_bytes.all.current"],
                        stats["allocated_bytes.all.peak"],
                        *_identity(backend, index),
                    )
        if _mps_started():
            in_use = torch.mps.current_allocated_memory()
            counters["mps:0"] = DeviceCounters(in_use, torch.mps.driver_allocated_memory(), in_use)
        return counters

    def compiled(self) -> Iterable[Edge]:
        frames = sys.modules.get("torch._dynamo.convert_frame")
        cache_of = getattr(
            sys.modules.get("torch._dynamo.eval_frame"), "_debug_get_cache_entry_list", None
        )
        seen = getattr(getattr(frames, "input_codes", None), "seen", ())
        if cache_of is None:
            return
        for code in filter(None, [reference() for reference in seen]):
            yield f"torch.compile({code.co_name})", _Compiled(len(cache_of(code)))

    def release_cache(self) -> None:
        for _, backend in _started_backends():
            backend.empty_cache()
        if _mps_started():
            torch.mps.empty_cache()


def _started_backends() -> Iterator[tuple[str, Any]]:
    """Device modules that the program has initialised. Asking the others would start them."""
    for kind in ("cuda", "xpu", "mtia", torch._C._get_privateuse1_backend_name()):
        backend = vars(torch).get(kind)
        offers = all(hasattr(backend, name) for name in ("is_initialized", "memory_stats"))
        if backend is not None and offers and backend.is_initialized():
            yield kind, backend


@cache
def _mps_started() -> bool:
    return sys.platform == "darwin" and bool(torch.backends.mps.is_available())


@cache
def _identity(backend: Any, index: int) -> tuple[int | None, str | None]:
    if not hasattr(backend, "get_device_properties"):
        return None, None
    properties = backend.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)
    return getattr(properties, "total_memory", None), None if uuid is None else str(uuid)


RUNTIME = Torch()
