"""The storages, shape and attachments of each kind of torch tensor."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from functools import cache
from itertools import filterfalse
from typing import Any

import torch

from memguard.interpreter import turns
from memguard.interpreter.introspect import class_dict, filled, is_a, mro, own_attributes, slots
from memguard.records import HOST
from memguard.runtimes.autograd import AutogradGraph
from memguard.runtimes.backward import unless_in_backward
from memguard.runtimes.base import Array, Block, Edge, Reader, named
from memguard.runtimes.mapped import DISK, is_mapped
from memguard.runtimes.spent import is_spent
from memguard.runtimes.torch_devices import pinned_block

_CUDA_BLOCK = 512  # the caching allocator rounds every request up to this
_OVERHEAD = 420
_pinned = 0  # bytes of pinned memory in use, as this reading began

# Read through the base class, since a subclass may redefine any of them.
_BASE = torch.Tensor.__mro__[1]
_storage = _BASE.untyped_storage
_size = _BASE.size
_is_cpu = _BASE.is_cpu.__get__
_is_pinned = _BASE.is_pinned
_is_leaf = _BASE.is_leaf.__get__
_requires_grad = _BASE.requires_grad.__get__
_layout = _BASE.layout.__get__
_grad = _BASE.grad.__get__
_grad_fn = _BASE.grad_fn.__get__
_HOOK_TABLES = [
    (f".{name}", vars(_BASE)[name].__get__)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    if name in vars(_BASE)
]
_BY_ROW = (_BASE.crow_indices, _BASE.col_indices, _BASE.values)
_BY_COLUMN = (_BASE.ccol_indices, _BASE.row_indices, _BASE.values)
SPARSE_PARTS = {
    torch.sparse_coo: (_BASE._indices, _BASE._values),
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


def reader_for(cls: type) -> Reader:
    """How to read a subclass of ``torch.Tensor``."""
    disabled = torch._C._disabled_torch_dispatch_impl
    hooks = (class_dict(base).get("__torch_dispatch__", disabled) for base in mro(cls))
    return _PLAIN if all(hook is disabled for hook in hooks) else _WRAPPER


def _blocks(tensor: Any) -> Iterable[Block]:
    try:
        storage = _storage(tensor)
        address = storage.data_ptr()
    except (RuntimeError, ValueError):  # sparse, mkldnn or lazy
        return _blocks_without_storage(tensor)
    if not address:  # meta or empty
        return ()
    if _is_cpu(tensor):
        return ((address, DISK if is_mapped(address) else HOST, _on_host(tensor, storage)),)
    return (_block(storage),)


def note_pinned(in_use: int) -> None:
    """Whether a tensor is pinned is a question for CUDA, which is put only once some are."""
    global _pinned
    _pinned = in_use


def _on_host(tensor: Any, storage: Any) -> int:
    size: int = storage.nbytes()
    if not _pinned or storage.data_ptr() % _CUDA_BLOCK:
        return size
    if not size < (block := pinned_block(size)) <= _pinned:
        return size
    turns.share_turn()
    with torch._C._DisableTorchDispatch():
        return block if _is_pinned(tensor) else size


def _block(storage: Any) -> Block:
    address, size = storage.data_ptr(), storage.nbytes()
    device, unit = _placement(storage.device)
    return address, DISK if device == HOST and is_mapped(address) else device, size + -size % unit


@cache
def _placement(device: Any) -> tuple[str, int]:
    """A device's name, and the unit in which it allocates."""
    name = HOST if device.type == "cpu" else str(device)
    return name, _CUDA_BLOCK if device.type == "cuda" else 1


def _blocks_without_storage(tensor: Any) -> list[Block]:
    if _BASE.is_mkldnn.__get__(tensor):
        return [(id(tensor), HOST, _visible(tensor))]
    if _layout(tensor) not in SPARSE_PARTS:
        return []
    # These getters are operators, which a dispatch mode of the user's would be shown.
    turns.share_turn()
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        parts = [get(tensor) for get in SPARSE_PARTS[_layout(tensor)]]
    return [block for part in parts for block in _blocks(part)]


def _shape(tensor: Any) -> tuple[int, ...]:
    try:
        return tuple(_size(tensor))
    except RuntimeError:  # nested tensors have none
        return ()


def _visible(tensor: Any) -> int:
    return int(_BASE.numel(tensor) * _BASE.element_size(tensor))


def _dtype(tensor: Any) -> str:
    return str(_BASE.dtype.__get__(tensor)).removeprefix("torch.")


def _sharers(tensor: Any) -> int:
    try:
        return max(1, int(torch._C._storage_Use_Count(_storage(tensor)._cdata)) - 1)
    except (AttributeError, RuntimeError, ValueError):
        return 1


def _is_lent(tensor: Any) -> bool:
    try:
        return not _storage(tensor).resizable()
    except (AttributeError, RuntimeError, ValueError):
        return False


def graph_of(tensor: Any) -> AutogradGraph | None:
    try:
        head = _grad_fn(tensor)
    except RuntimeError:  # a view made under no_grad, whose base was then edited
        return None
    return None if head is None or is_spent(head) else AutogradGraph(head)


def _gradients(tensors: list[Any]) -> list[object]:
    leaves = list(filter(_is_leaf, filter(_requires_grad, tensors)))  # reading a non-leaf's warns
    found = unless_in_backward(map(_grad, leaves)) if leaves else None
    frozen = map(_grad, filterfalse(_requires_grad, tensors))  # which no backward touches
    return [gradient for gradient in (*(found or ()), *frozen) if gradient is not None]


def _attachments(tensor: Any) -> list[Edge]:
    """Hooks and attributes. Asking for ``__dict__`` would give one to each tensor that has none."""
    edges: list[Edge] = []
    for referent in gc.get_referents(tensor):
        if type(referent) is dict:
            edges += named(referent.copy())
        elif is_a(referent, dict):
            edges += [(step, referent) for step, get in _HOOK_TABLES if get(tensor) is referent]
    return edges


def _wrapped(wrapper: Any) -> list[Any]:
    """The tensors inside a wrapper such as DTensor, whose own storage has the global size.

    ``__tensor_flatten__`` would name them, but on a user's subclass it is user code.
    """
    values = [
        *own_attributes(wrapper).values(),
        *dict(filled(wrapper, slots(type(wrapper)))).values(),
    ]
    return [value for value in values if is_a(value, torch.Tensor)]


def _innermost(wrapper: Any) -> list[Any]:
    """The plain tensors under any number of wrappers, which may refer to each other."""
    plain: list[Any] = []
    pending, seen = [wrapper], {id(wrapper)}
    while pending:
        for inner in _wrapped(pending.pop(0)):
            if id(inner) not in seen:
                seen.add(id(inner))
                (plain if reader_for(type(inner)) is _PLAIN else pending).append(inner)
    return plain


def _wrapper_blocks(wrapper: Any) -> list[Block]:
    blocks = [block for inner in _innermost(wrapper) for block in _blocks(inner)]
    try:
        storage = _storage(wrapper)
        # Asking a fake tensor for its address draws a warning.
        if storage.device.type != "meta" and storage.data_ptr():
            blocks.append(_block(storage))
    except (RuntimeError, ValueError):  # the usual case: it has no memory of its own
        pass
    return blocks


def _wrapper_shape(wrapper: Any) -> tuple[int, ...]:
    return next(map(_shape, _innermost(wrapper)), ())


_PLAIN = Reader(
    array=Array(
        _blocks,
        _shape,
        _OVERHEAD,
        _visible,
        _sharers,
        graph_of,
        _gradients,
        _is_lent,
        _dtype,
    ),
    members=_attachments,
)
# With a ``__torch_dispatch__``, even the size, layout and device may come from the user's code.
_WRAPPER = Reader(
    array=Array(
        _wrapper_blocks,
        _wrapper_shape,
        _OVERHEAD,
        graph=graph_of,
        gradients=_gradients,
        dtype=_dtype,
    )
)
