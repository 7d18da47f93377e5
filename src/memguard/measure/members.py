"""The named parts of Python's own kinds of object: instances, functions, generators and so on."""

from __future__ import annotations

import functools
import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from memguard.introspect import class_dict, derives, dict_offset, instance_dict, is_a, mro
from memguard.measure.containers import Container, container_for
from memguard.paths import ANY_ITEM, CLOSURE, DEFAULT, UNNAMED
from memguard.runtimes.base import Edge

Members = Callable[[Any], Iterable[Edge]]

CACHED_FUNCTION: type = type(functools.lru_cache(int))
_STATELESS = {
    id(cls)
    for cls in (
        *(str, int, float, bool, type(None), property, classmethod, staticmethod),
        *(types.BuiltinFunctionType, types.GetSetDescriptorType, types.MemberDescriptorType),
        *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ModuleType),
    )
}
_MUTABLE = {id(cls) for cls in (list, dict, set, deque, defaultdict, OrderedDict, CACHED_FUNCTION)}
_PYTHON_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_flags = vars(type)["__flags__"].__get__


def named(namespace: Any) -> list[Edge]:
    return [(f".{name}", value) for name, value in list(namespace.items()) if type(name) is str]


def attributes(obj: object) -> list[Edge]:
    return named(dict.copy(instance_dict(obj)))


def class_attributes(cls: type, *, only_data: bool) -> list[Edge]:
    return [
        (f".{name}", value)
        for name, value in list(class_dict(cls).items())
        if (not only_data or may_hold_data(value))
        and type(name) is str
        and (name[:2] != "__" or callable(value))
    ]


def may_hold_data(value: Any) -> bool:
    """False for what most of a library is made of: functions and descriptors with no state."""
    if type(value) is not types.FunctionType:
        return id(type(value)) not in _STATELESS
    if value.__closure__ is None and value.__defaults__ is None:
        return False
    kept = (*gc.get_referents(*(value.__closure__ or ())), *(value.__defaults__ or ()))
    return any(id(type(each)) in _MUTABLE for each in kept)


def _function(function: types.FunctionType) -> Iterator[Edge]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        for value in gc.get_referents(cell):  # empty for an unbound cell
            yield CLOSURE + name, value
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = zip(positional, reversed(function.__defaults__ or ()), strict=False)
    for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield DEFAULT + name, value
    yield from attributes(function)


def referents(obj: object) -> list[Edge]:
    return [(UNNAMED, referent) for referent in gc.get_referents(obj)]


def _generator(generator: Any) -> list[Edge]:
    """The variables of a paused generator or a finished frame.

    Their names are only known through ``f_locals``, and reading that changes the frame.
    """
    edges = []
    for referent in gc.get_referents(generator):
        if type(referent) is types.FrameType and type(generator) is not types.FrameType:
            edges += _generator(referent)  # before 3.11 the frame is an object of its own
        elif type(referent) not in (types.CodeType, types.FunctionType):
            edges.append((".<locals>", referent))
    return edges


def _fields(base: type, *names: str) -> Members:
    getters = [(f".{name}", vars(base)[name].__get__) for name in names]
    return lambda obj: [*((step, get(obj)) for step, get in getters), *attributes(obj)]


def _bound_builtin(method: Any) -> list[Edge]:
    return [(".__self__", method.__self__)]


_SPECIAL: tuple[tuple[type, Members], ...] = (
    (types.FunctionType, _function),
    (types.MethodType, lambda method: [(".__self__", method.__self__), (UNNAMED, method.__func__)]),
    (types.BuiltinMethodType, _bound_builtin),
    (functools.partial, _fields(functools.partial, "func", "args", "keywords")),
    (BaseException, _fields(BaseException, "args", "__traceback__", "__cause__", "__context__")),
    (types.GeneratorType, _generator),
    (types.CoroutineType, _generator),
    (types.FrameType, _generator),
    (CACHED_FUNCTION, attributes),
)


def members_for(cls: type) -> Members | None:
    """How to list the parts of an instance, besides the entries of a container."""
    for base, members in _SPECIAL:
        if derives(cls, base):
            return members
    slots = [
        (f".{name}", member.__get__)
        for base in mro(cls)
        if "__slots__" in class_dict(base)
        for name, member in class_dict(base).items()
        if type(member) is types.MemberDescriptorType
    ]
    if container_for(cls) is None and not is_pure_python(cls):
        return lambda obj: [*attributes(obj), *_hidden(obj)]
    if slots:
        return lambda obj: [*attributes(obj), *_slot_values(obj, slots)]
    return attributes if dict_offset(cls) else None


def is_pure_python(cls: type) -> bool:
    """Whether a class and all its bases were written in Python, so attributes are all it holds."""
    return all(
        _flags(base) & _PYTHON_CLASS and type(class_dict(base).get("__new__")) is not type(len)
        for base in mro(cls)[:-1]
    )


def _hidden(obj: object) -> list[Edge]:
    own = instance_dict(obj)
    return [edge for edge in referents(obj) if edge[1] is not own]


def _slot_values(obj: object, slots: list[tuple[str, Any]]) -> Iterator[Edge]:
    for step, get in slots:
        try:
            yield step, get(obj)
        except AttributeError:  # not assigned
            continue


def _sample_cache(function: Any, most: int) -> tuple[list[Edge], int]:
    """An unbounded cache keeps its results in one dict; a bounded one lists them directly."""
    found = [edge[1] for edge in _hidden(function) if not is_a(edge[1], type)]
    entries = function.cache_info().currsize
    if function.cache_info().maxsize is None:
        tables = [table for table in found if type(table) is dict]
        reader = container_for(dict)
        assert reader is not None
        return reader.sample(tables[0], most) if tables else ([], entries)
    share = min(1.0, most / max(1, entries))
    return [(ANY_ITEM, item) for item in found[: int(len(found) * share)]], int(entries * share)


FUNCTION_CACHE = Container(
    length=lambda function: int(function.cache_info().currsize),
    sample=_sample_cache,
    bounded=lambda function: function.cache_info().maxsize is not None,
)
