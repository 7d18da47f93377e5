"""The private parts of torch that spilling needs."""

from __future__ import annotations

import ctypes
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from memguard.fixes.spill.references import Held
from memguard.fixes.spill.segments import Segment
from memguard.interpreter.atomic import Change, Check, expect

# A StorageImpl starts with a vtable and reference counts, then the data pointer, and then its
# deleter and the deleter's context in either order.
_Header = ctypes.c_size_t * 6


class Storages:
    """Reads and exchanges CPU storages. Use it only if ``supported``, inside ``unobserved()``."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.unobserved = torch._C.DisableTorchFunction
        self.supported = (
            hasattr(torch._C, "_storage_Use_Count")
            and hasattr(torch.Tensor, "_use_count")
            and hasattr(getattr(torch, "UntypedStorage", None), "_swap_data_ptr_")  # as tested
            and self._learn_layout()
        )

    def address(self, storage: Any) -> int:
        """Like ``data_ptr()``, which would make a lazily cloned storage copy itself."""
        address: int = _Header.from_address(storage._cdata)[self._pointer_at]
        return address

    def owns_memory(self, storage: Any) -> bool:
        """Whether the bytes came from the plain CPU allocator, and die with the storage.

        ``resizable()`` cannot tell: it is true for pinned memory, and false after ``numpy()``.
        """
        return self._deleter(storage) == self._plain_deleter

    def expect_users(self, storage: Any, tensors: int) -> Check:
        """That this many distinct tensors use the storage, besides our own handle on it."""
        return expect(tensors + 1, storage._cdata, self._torch._C._storage_Use_Count)

    def expect_uses(self, tensor: Held, views: int) -> Check:
        """That no DLPack export, autograd graph or other C++ code holds the tensor."""
        return expect(views + 1, tensor, attrgetter("value"), self._torch.Tensor._use_count)

    def expect_address(self, storage: Any, address: int) -> Check:
        return expect(address, self._pointer_at, _Header.from_address(storage._cdata).__getitem__)

    def base(self, tensor: Any) -> Any:
        return tensor._base

    def identity(self, storage: Any) -> int:
        return int(storage._cdata)

    @cached_property
    def idle_handle_references(self) -> int:
        """The references to a storage's Python object that torch itself keeps."""
        with self.unobserved():
            tensor = self._torch.empty(1, device="cpu")
            return Held(tensor.untyped_storage()).strangers()

    def exchange(self, storage: Any, segment: Segment, offset: int) -> list[Change]:
        """Swap data and deleter with an heir, which the changes keep alive.

        torch's own ``_swap_data_ptr_`` takes the allocator along, without which nothing can grow.
        """
        heir = self._torch.frombuffer(
            segment.memory, dtype=self._torch.uint8, count=storage.nbytes(), offset=offset
        ).untyped_storage()
        ours, heirs = (_Header.from_address(each._cdata) for each in (storage, heir))
        words = slice(self._pointer_at, self._pointer_at + 3)
        return [
            partial(id, heir),
            partial(ours.__setitem__, words, heirs[words]),
            partial(heirs.__setitem__, words, ours[words]),
        ]

    def _learn_layout(self) -> bool:
        plain = self._torch.UntypedStorage(1, device="cpu")
        header = list(_Header.from_address(plain._cdata))
        if plain.data_ptr() not in header[:-2]:
            return False
        self._pointer_at = header.index(plain.data_ptr())
        self._plain_deleter = self._deleter(plain)
        return self._plain_deleter.count(None) == 1

    def _deleter(self, storage: Any) -> list[int | None]:
        """The deleter and its context, with ``None`` for a context that is the data itself."""
        at = self._pointer_at
        address, *deleter = _Header.from_address(storage._cdata)[at : at + 3]
        return [None if word == address else word for word in deleter]
