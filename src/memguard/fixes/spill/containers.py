"""Listing what an object holds, and where, without running any of its code."""

from __future__ import annotations

import gc
import types
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from memguard.fixes.spill.references import Slot
from memguard.introspect import (
    class_dict,
    class_module,
    class_name,
    derives,
    dict_offset,
    instance_dict,
    mro,
)

# The slot is None where the value cannot be overwritten.
Entry = tuple[object, Slot | None]
Reader = Callable[[Any], Iterator[Entry]]

SCALARS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes)))

_NEVER_ENTERED = (types.ModuleType, type, types.FunctionType, types.FrameType)
_RUNTIME_PACKAGES = ("tensorflow", "jax", "jaxlib")
# lru_cache, and the proxy under TensorFlow's dict and tuple wrappers, keep their contents in C.
_OPAQUE_CLASSES = ("_lru_cache_wrapper", "ObjectProxy")


def readers(cls: type) -> list[Reader]:
    """The ways in which instances of a class hold values. Empty for a class to stay out of."""
    if _is_off_limits(cls):
        return []
    if any(class_name(base) in _OPAQUE_CLASSES for base in mro(cls)):
        return [_referents]
    found = [reader for base, reader in _BUILT_INS if derives(cls, base)]
    if dict_offset(cls):
        found.append(_attributes)
    if descriptors := _slot_descriptors(cls):
        found.append(partial(_slot_values, descriptors))
    return found


def is_rebuildable(cls: type) -> bool:
    """Whether instances are tuples with no state besides their items."""
    return cls is tuple or (
        mro(cls)[1:] == (tuple, object) and not dict_offset(cls) and "_fields" in class_dict(cls)
    )


def _is_off_limits(cls: type) -> bool:
    module = class_module(cls)
    if module.partition(".")[0] in _RUNTIME_PACKAGES:
        return not module.endswith((".data_structures", ".module"))
    # A Keras TrackedList's tracker leads out of the holder, to the rest of the layer.
    is_tracker = module.startswith("keras.") and class_name(cls) == "Tracker"
    return is_tracker or any(derives(cls, base) for base in _NEVER_ENTERED)


def _list_items(items: list[object]) -> Iterator[Entry]:
    for index, item in enumerate(list.__iter__(items)):
        if id(type(item)) not in SCALARS:
            yield item, Slot(list.__getitem__, list.__setitem__, (items, index))


def _deque_items(items: deque[object]) -> Iterator[Entry]:
    for index, item in enumerate(list(deque.__iter__(items))):
        if id(type(item)) not in SCALARS:
            yield item, Slot(deque.__getitem__, deque.__setitem__, (items, index))


def _dict_values(items: dict[object, object]) -> Iterator[Entry]:
    # Copies, since another thread may be adding entries. A slot is checked again before use.
    for key, item in zip(list(dict.keys(items)), list(dict.values(items)), strict=False):
        if id(type(item)) not in SCALARS:
            slot = Slot(dict.get, dict.__setitem__, (items, key))
            yield item, slot if _hashes_natively(key) else None


def _tuple_items(items: tuple[object, ...]) -> Iterator[Entry]:
    return ((item, None) for item in tuple.__iter__(items))


def _attributes(obj: object) -> Iterator[Entry]:
    yield instance_dict(obj), None


def _referents(obj: object) -> Iterator[Entry]:
    return ((item, None) for item in gc.get_referents(obj))


def _slot_values(descriptors: list[types.MemberDescriptorType], obj: object) -> Iterator[Entry]:
    member = types.MemberDescriptorType
    for descriptor in descriptors:
        try:
            yield descriptor.__get__(obj), Slot(member.__get__, member.__set__, (descriptor, obj))
        except AttributeError:  # never assigned
            continue


def _slot_descriptors(cls: type) -> list[types.MemberDescriptorType]:
    return [
        descriptor
        for base in mro(cls)
        if "__slots__" in class_dict(base)
        for name, descriptor in class_dict(base).items()
        if type(descriptor) is types.MemberDescriptorType
        and descriptor.__objclass__ is base
        and descriptor.__name__ == name
    ]


def _hashes_natively(key: object) -> bool:
    """Whether the key can be looked up without calling a ``__hash__`` written in Python."""
    pending = [key]
    while pending:
        part = pending.pop()
        hasher = next(class_dict(c)["__hash__"] for c in mro(type(part)) if _defines_hash(c))
        if type(hasher) is not types.WrapperDescriptorType:
            return False
        if derives(type(part), tuple):
            pending.extend(tuple.__iter__(part))  # type: ignore[arg-type]
    return True


def _defines_hash(cls: type) -> bool:
    return "__hash__" in class_dict(cls)


_BUILT_INS: list[tuple[type, Reader]] = [
    (list, _list_items),
    (deque, _deque_items),
    (dict, _dict_values),
    (tuple, _tuple_items),
]
