"""Listing what an object holds, and where, without running any of its code."""

from __future__ import annotations

import gc
import types
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from memguard.fixes.spill.references import Place
from memguard.interpreter.introspect import (
    class_dict,
    class_module,
    class_name,
    class_names,
    derives,
    dict_offset,
    filled,
    instance_dict,
    mro,
    slots,
)

# The place is None where it cannot be checked again.
Reference = tuple[object, Place | None]

SCALARS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes)))

_NEVER_ENTERED = (types.ModuleType, type, types.FunctionType, types.FrameType)
_RUNTIME_PACKAGES = ("tensorflow", "jax", "jaxlib")
# lru_cache, and the proxy under TensorFlow's dict and tuple wrappers, keep their contents in C.
_OPAQUE_CLASSES = ("_lru_cache_wrapper", "ObjectProxy")


class Contents(NamedTuple):
    """The ways in which instances of a class hold values."""

    parts: list[Callable[[Any], Iterator[Reference]]]
    base: Any = None  # the built-in container, if they are one

    def length(self, obj: object) -> int:
        return int(self.base.__len__(obj)) if self.base else 0

    def items(self, obj: object, start: int, count: int) -> list[Reference]:
        """Those of a container, from the position ``start``."""
        if self.base is dict:
            pairs = _stretch(dict.items, obj, start, count)
            return [(v, Place(dict.get, obj, k) if _hashes_natively(k) else None) for k, v in pairs]
        read = self.base.__getitem__
        if self.base is deque:
            values = _stretch(deque.__iter__, obj, start, count)
        else:
            values = read(obj, slice(start, start + count))
        return [(value, Place(read, obj, index)) for index, value in enumerate(values, start)]


def layout(cls: type) -> Contents | None:
    """None for a class to stay out of."""
    if _is_off_limits(cls):
        return None
    if any(name in _OPAQUE_CLASSES for name in class_names(cls)):
        return Contents([_referents])
    parts: list[Callable[[Any], Iterator[Reference]]] = [_attributes] if dict_offset(cls) else []
    if descriptors := slots(cls):
        parts.append(partial(_slot_values, descriptors))
    base = next((base for base in (list, deque, dict, tuple) if derives(cls, base)), None)
    return Contents(parts, base) if parts or base else None


def _is_off_limits(cls: type) -> bool:
    module = class_module(cls)
    if module.partition(".")[0] in _RUNTIME_PACKAGES:
        return not module.endswith((".data_structures", ".module"))
    # A Keras TrackedList's tracker leads out of the holder, to the rest of the layer.
    is_tracker = module.startswith("keras.") and class_name(cls) == "Tracker"
    return is_tracker or any(derives(cls, base) for base in _NEVER_ENTERED)


def _stretch(iterate: Callable[[Any], Any], obj: object, start: int, count: int) -> list[Any]:
    """In one native call, since another thread may be adding entries."""
    return list(islice(chain.from_iterable(map(iterate, [obj])), start, start + count))


def _attributes(obj: object) -> Iterator[Reference]:
    yield instance_dict(obj), None


def _referents(obj: object) -> Iterator[Reference]:
    return ((item, None) for item in gc.get_referents(obj))


def _slot_values(descriptors: dict[str, Any], obj: object) -> Iterator[Reference]:
    for name, value in filled(obj, descriptors):
        yield value, Place(types.MemberDescriptorType.__get__, descriptors[name], obj)


def _hashes_natively(key: object) -> bool:
    """Whether the key can be looked up without calling a ``__hash__`` written in Python."""
    if id(type(key)) in SCALARS:
        return True
    pending = [key]
    while pending:
        part = pending.pop()
        tables = map(class_dict, mro(type(part)))
        hasher = next(table["__hash__"] for table in tables if "__hash__" in table)
        if type(hasher) is not types.WrapperDescriptorType:
            return False
        if derives(type(part), tuple):
            pending.extend(tuple.__iter__(part))  # type: ignore[arg-type]
    return True
