"""NumPy arrays."""

from __future__ import annotations

import mmap
import sys
from typing import Any

import numpy as np

from memguard.interpreter.introspect import class_name, derives, instance_dict, is_a
from memguard.records import HOST
from memguard.records.paths import ANY_ITEM, UNNAMED
from memguard.runtimes.base import (
    INERT,
    Array,
    Block,
    Container,
    Edge,
    Reader,
    Runtime,
    attributes,
    stride_for,
)
from memguard.runtimes.mapped import DISK, is_mapped

# Read through the base class, since a subclass may redefine any of them.
_base = np.ndarray.base.__get__
_dtype = np.ndarray.dtype.__get__
_nbytes = np.ndarray.nbytes.__get__
_shape = np.ndarray.shape.__get__
_interface = np.ndarray.__array_interface__.__get__


def _lender(array: Any) -> Any:
    """The object whose memory an array shows, if that is not its own."""
    lender = _base(array)
    if type(lender) is memoryview:
        return lender.obj
    if class_name(type(lender)) == "DummyArray":  # as_strided puts one in between
        return instance_dict(lender).get("base")
    return lender


def _owner(array: Any) -> Any:
    while _base(array) is not None and is_a(lender := _lender(array), np.ndarray):
        array = lender
    return array


def _blocks(array: Any) -> tuple[Block]:
    if _base(array) is not None:
        return (_borrowed_block(_owner(array)),)
    address = _interface(array)["data"][0]
    return ((address, DISK if is_mapped(address) else HOST, _nbytes(array)),)


def _borrowed_block(owner: Any) -> Block:
    lender = _lender(owner)
    torch = sys.modules.get("torch")
    if torch is not None and is_a(lender, torch.Tensor):
        storage = torch.Tensor.untyped_storage(lender)
        address, size = storage.data_ptr(), storage.nbytes()
    elif type(lender) is bytes or type(lender) is bytearray:
        address, size = id(lender), len(lender)
    else:
        address, size = _interface(owner)["data"][0], _nbytes(owner)
    on_disk = _maps_a_file(lender) or is_mapped(address)
    return address, DISK if on_disk else HOST, size


def _maps_a_file(lender: Any) -> bool:
    try:
        return is_a(lender, mmap.mmap) and mmap.mmap.size(lender) >= 0
    except (OSError, ValueError):  # an anonymous mapping has no file to measure
        return False


def _sharers(array: Any) -> int:
    owner = _owner(array)
    return 1 if owner is array else max(1, sys.getrefcount(owner) - 2)


def _members(array: Any) -> list[Edge]:
    """A subclass's attributes, such as a mask, and the entries of an array of objects."""
    edges = [] if type(array) is np.ndarray else attributes(array)
    if _dtype(array).kind == "O":
        edges.append((UNNAMED, np.ndarray.view(array, np.ndarray).flat))
    return edges


def _sample_objects(flat: Any, most: int) -> tuple[list[Edge], int]:
    items = flat[:: stride_for(len(flat), most)].tolist()
    return [(ANY_ITEM, item) for item in items], len(items)


_ARRAY = Reader(
    array=Array(
        _blocks,
        _shape,
        overhead=144,
        visible=_nbytes,
        sharers=_sharers,
        dtype=lambda array: str(_dtype(array).name),
    ),
    members=_members,
)
_FLAT = Reader(container=Container(len, _sample_objects))


class NumPy(Runtime):
    def reader(self, cls: type) -> Reader | None:
        if derives(cls, np.ndarray):
            return _ARRAY
        if cls is np.flatiter:
            return _FLAT
        return INERT if derives(cls, np.generic) or derives(cls, np.dtype) else None


RUNTIME = NumPy()
