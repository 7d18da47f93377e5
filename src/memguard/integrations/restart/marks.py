"""Fingerprints of values: to tell whether one has changed, or is the same in another process."""

from __future__ import annotations

import datetime
import gc
import hashlib
import io
import numbers
import operator
import pickle
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from memguard.interpreter.introspect import class_name, class_package, instance_dict, is_a
from memguard.records.units import MIB

_SCALARS = (
    *(type(None), str, bytes, range, PurePath, Enum, numbers.Number),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_LIBRARY_SCALARS = (
    ("numpy", "generic"),
    ("numpy", "dtype"),
    ("torch", "dtype"),
    ("torch", "device"),
)
_BLOCK = 4 * MIB  # of an array, copied at a time: room is short, and it may be on a device
_MOST_READ = 100_000  # objects in a list. Reading one copies a page that forked workers share


def is_of(obj: object, module: str, name: str) -> bool:
    """Whether it is of a library's class, without importing the library."""
    cls = instance_dict(sys.modules.get(module)).get(name)
    return cls is not None and is_a(obj, cls)


def is_scalar(value: object) -> bool:
    return issubclass(type(value), _SCALARS) or any(is_of(value, *cls) for cls in _LIBRARY_SCALARS)


def is_plain_tensor(obj: Any) -> bool:
    """Whether its bytes are all there is to it."""
    torch = sys.modules.get("torch")
    if torch is None or type(obj) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return obj.layout is torch.strided and not (obj.is_meta or obj.is_quantized or obj.is_nested)


def blocks(array: Any) -> Iterator[Any]:
    """The bytes of a plain tensor or a NumPy array, a few rows at a time."""
    torch = sys.modules["torch"] if is_plain_tensor(array) else None
    array = array.detach() if torch else array
    array = array if array.ndim else array.reshape(1)
    rows = max(1, _BLOCK * len(array) // max(1, array.nbytes))
    for start in range(0, len(array) if array.nbytes else 0, rows):
        block = array[start : start + rows]
        if torch:
            flat = torch.empty(block.numel(), dtype=block.dtype, device="cpu")
            yield flat.view(block.shape).copy_(block).view(-1).view(torch.uint8).numpy()
        else:
            yield block.tobytes()


def digest(value: Any) -> str:
    """It does not depend on addresses, on which parts are shared, or on the order of a set."""
    whole, length = hashlib.sha256(), 0
    if type(value) in (list, tuple) and (length := len(value)) > _MOST_READ:
        value = value if isinstance(value[0], int | float) else value[:: length // _MOST_READ + 1]
    pickler = _Digester(SimpleNamespace(write=whole.update), protocol=4)
    pickler.fast = True
    with suppress(Exception):  # what cannot be read is compared as far as it could be
        pickler.dump((length, value))
    return whole.hexdigest()[:32]


class _Digester(pickle.Pickler):
    def persistent_id(self, obj: Any) -> object:
        if type(obj) in (str, int, float, tuple, list, dict):
            return None
        if is_a(obj, set) or is_a(obj, frozenset):
            return sorted(map(digest, obj))
        if is_of(obj, "numpy", "ndarray") and obj.dtype.hasobject:
            return obj.ravel().tolist()
        if is_of(obj, "numpy", "memmap"):  # its values are in a file
            return str(obj.dtype), obj.shape
        if is_plain_tensor(obj) or is_of(obj, "numpy", "ndarray"):
            sums = [zlib.crc32(block) for block in blocks(obj)]
            return str(obj.dtype), tuple(obj.shape), sums
        if is_of(obj, "torch", "Tensor"):
            return class_name(type(obj)), obj._version
        if class_package(type(obj)) == "pyarrow" and hasattr(obj, "to_pylist"):  # immutable
            return len(obj), obj.slice(0, 64).to_pylist()
        return getattr(obj, "__qualname__", "") if callable(obj) else None


def position(iterator: Any, depth: int = 3) -> object:
    """Something that changes, within this process, when an iterator is advanced."""
    if issubclass(type(iterator), io.IOBase):
        with suppress(OSError, ValueError):
            return None if iterator.writable() else iterator.tell()
        return None
    seen: list[object] = [repr(iterator), operator.length_hint(iterator)]
    seen.append(getattr(getattr(iterator, "gi_frame", None), "f_lasti", None))
    for part in (*gc.get_referents(iterator), *instance_dict(iterator).values()):
        if issubclass(type(part), Iterator) and depth:
            seen.append(position(part, depth - 1))
        elif is_a(part, list):
            seen.append(len(part))
        elif is_scalar(part) or is_plain_tensor(part) or is_of(part, "numpy", "ndarray"):
            seen.append(digest(part) if is_scalar(part) else id(part))
    return seen
