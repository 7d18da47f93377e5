"""NumPy arrays."""

from __future__ import annotations

import mmap
import sys
from typing import Any

import numpy as np

from memguard.introspect import derives, is_a
from memguard.records import HOST
from memguard.runtimes.base import INERT, Array, Block, Reader, Runtime
from memguard.runtimes.mapped import DISK, is_mapped

# Read through the base class, since a subclass may redefine any of them.
_base = np.ndarray.base.__get__
_nbytes = np.ndarray.nbytes.__get__
_shape = np.ndarray.shape.__get__
_interface = np.ndarray.__array_interface__.__get__


def _owner(array: Any) -> Any:
    """The array whose memory a view shows."""
    while is_a(_base(array), np.ndarray):
        array = _base(array)
    return array


def _blocks(array: Any) -> tuple[Block]:
    owner = _owner(array)
    address, size, lender = _interface(owner)["data"][0], _nbytes(owner), _base(owner)
    torch = sys.modules.get("torch")
    if torch is not None and is_a(lender, torch.Tensor):
        storage = torch.Tensor.untyped_storage(lender)
        address, size = storage.data_ptr(), storage.nbytes()
    on_disk = is_a(lender, mmap.mmap) or is_mapped(address)
    return ((address, DISK if on_disk else HOST, size),)


def _sharers(array: Any) -> int:
    owner = _owner(array)
    return 1 if owner is array else sys.getrefcount(owner) - 2


_ARRAY = Reader(array=Array(_blocks, _shape, overhead=144, visible=_nbytes, sharers=_sharers))


class NumPy(Runtime):
    def reader(self, cls: type) -> Reader | None:
        if derives(cls, np.ndarray):
            return _ARRAY
        return INERT if derives(cls, np.generic) or derives(cls, np.dtype) else None


RUNTIME = NumPy()
