"""Reading foreign objects without running any of their code.

``getattr``, ``isinstance``, ``len`` and ``vars`` can all reach a method that the user wrote.
Everything here goes to the interpreter's own slots instead.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

# Takes an address, because converting a py_object argument would look up ``__class__``.
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
_TYPE_SLOTS = vars(type)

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


def derives(cls: type, base: type) -> bool:
    """``issubclass`` without a metaclass's say."""
    return type.__subclasscheck__(base, cls)


def is_a(obj: object, base: type) -> bool:
    """``isinstance`` without ``__class__`` or a metaclass's say."""
    return type.__subclasscheck__(base, type(obj))


def instance_dict(obj: object) -> dict[Any, Any]:
    """The object's real ``__dict__``, or an empty one if it has none."""
    if not dict_offset(type(obj)):
        return {}
    attributes = _generic_dict(id(obj), None)
    return attributes if is_a(attributes, dict) else {}


def own_attributes(obj: object) -> dict[str, Any]:
    """A copy of the object's ``__dict__``, which no other thread can change under its reader."""
    attributes = instance_dict(obj)
    if type(attributes) is dict:
        return attributes.copy()
    # ``self.__dict__ = self`` in a subclass of dict, whose own methods even ``dict.copy`` calls.
    return {name: value for name, value in list(dict.items(attributes)) if type(name) is str}
