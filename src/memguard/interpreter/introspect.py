"""Reading foreign objects without running any of their code.

``getattr``, ``isinstance``, ``len`` and ``vars`` can all reach a method that the user wrote.
Everything here goes to the interpreter's own slots instead.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

# Takes an address, because converting a py_object argument would look up ``__class__``.
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
_TYPE_SLOTS = vars(type)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which only native code can set
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_flags: Callable[[type], int] = _TYPE_SLOTS["__flags__"].__get__

mro: Callable[[type], tuple[type, ...]] = _TYPE_SLOTS["__mro__"].__get__
class_dict: Callable[[type], Mapping[str, Any]] = _TYPE_SLOTS["__dict__"].__get__
class_name: Callable[[type], str] = _TYPE_SLOTS["__name__"].__get__
dict_offset: Callable[[type], int] = _TYPE_SLOTS["__dictoffset__"].__get__


def class_module(cls: type) -> str:
    try:
        module = _TYPE_SLOTS["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def class_package(cls: type) -> str:
    return class_module(cls).partition(".")[0]


def class_names(cls: type, within: str | tuple[str, ...] = "") -> list[str]:
    """Of a class and its bases, nearest first: those whose module's name starts ``within``."""
    return [class_name(base) for base in mro(cls) if class_module(base).startswith(within)]


def derives(cls: type, base: type) -> bool:
    """``issubclass`` without a metaclass's say."""
    return type.__subclasscheck__(base, cls)


def is_a(obj: object, base: type) -> bool:
    """``isinstance`` without ``__class__`` or a metaclass's say."""
    return type.__subclasscheck__(base, type(obj))


def is_static(cls: type) -> bool:
    """Whether a class is compiled in, and so lives as long as the process."""
    return not _flags(cls) & _HEAP_TYPE


def is_pure_python(cls: type) -> bool:
    """Whether a class and all its bases were written in Python, so attributes are all it holds."""
    return all(
        not is_static(base)
        and not _flags(base) & _IMMUTABLE_TYPE
        and type(class_dict(base).get("__new__")) is not type(len)
        for base in mro(cls)[:-1]
    )


def slots(cls: type) -> dict[str, MemberDescriptorType]:
    """The descriptors that ``__slots__`` made in a class and its bases, by name."""
    return {
        name: member
        for base in reversed(mro(cls))
        if "__slots__" in class_dict(base)
        for name, member in list(class_dict(base).items())
        if type(member) is MemberDescriptorType
        and member.__objclass__ is base
        and member.__name__ == name
    }


def filled(obj: object, descriptors: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The values of those slots that have one."""
    for name, descriptor in descriptors.items():
        try:
            yield name, descriptor.__get__(obj)
        except (AttributeError, IndexError):
            continue


def by_type(objects: list[Any]) -> list[list[Any]]:
    """The objects in groups of one type. Types go by id, since hashing one asks its metaclass."""
    kinds = list(map(id, map(type, objects)))
    distinct = dict.fromkeys(kinds)
    if len(distinct) == 1:
        return [objects]
    groups: dict[int, list[Any]] = {kind: [] for kind in distinct}
    for kind, obj in zip(kinds, objects, strict=True):
        groups[kind].append(obj)
    return list(groups.values())


def instance_dict(obj: object) -> dict[Any, Any]:
    """The object's real ``__dict__``, or an empty one if it has none."""
    if not dict_offset(type(obj)):
        return {}
    attributes = _generic_dict(id(obj), None)
    return attributes if is_a(attributes, dict) else {}


def instance_dicts(objects: list[Any]) -> list[dict[Any, Any]]:
    """The same for a model's many objects of one type, at a tenth of the cost for each."""
    cls = type(objects[0])
    slot = next((class_dict(b)["__dict__"] for b in mro(cls) if "__dict__" in class_dict(b)), None)
    # An extension's descriptor may ask a wrapped object. The one that Python adds never does.
    if type(slot) is GetSetDescriptorType and is_pure_python(slot.__objclass__):
        return list(map(slot.__get__, objects))
    return list(map(instance_dict, objects))


def values_of(tables: Iterable[dict[Any, Any]]) -> list[Any]:
    """In one native call, so that no other thread changes a table under its reader."""
    return list(chain.from_iterable(map(dict.values, tables)))


def own_attributes(obj: object) -> dict[str, Any]:
    """A copy of the object's ``__dict__``, which no other thread can change under its reader."""
    attributes = instance_dict(obj)
    if type(attributes) is dict:
        return attributes.copy()
    # ``self.__dict__ = self`` in a subclass of dict, whose own methods even ``dict.copy`` calls.
    return {name: value for name, value in list(dict.items(attributes)) if type(name) is str}


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
