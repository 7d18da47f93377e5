"""The named parts of Python's own kinds of object: instances, functions, generators and so on."""

from __future__ import annotations

import contextvars
import functools
import gc
import io
import re
import threading
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from typing import Any

from memguard.interpreter.introspect import (
    class_dict,
    derives,
    dict_offset,
    filled,
    instance_dict,
    is_a,
    is_pure_python,
    mro,
    slots,
)
from memguard.measure.walk.containers import DICT, container_for
from memguard.measure.walk.frame_locals import read_generator
from memguard.records.paths import ANY_ITEM, CLOSURE, DEFAULT, LOCALS, UNNAMED
from memguard.runtimes.base import Container, Edge, attributes, named

Members = Callable[[Any], Iterable[Edge]]

CACHED_FUNCTION: type = type(functools.lru_cache(int))
_TUPLE_FIELD = type(vars(namedtuple("_", "field"))["field"])
_STATELESS = {
    id(cls)
    for cls in (
        *(str, int, float, bool, type(None), property, classmethod, staticmethod),
        *(types.BuiltinFunctionType, types.GetSetDescriptorType, types.MemberDescriptorType),
        *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ModuleType),
        *(_TUPLE_FIELD, types.ClassMethodDescriptorType, re.Pattern),
    )
}
_MUTABLE = {id(cls) for cls in (list, dict, set, deque, defaultdict, OrderedDict, CACHED_FUNCTION)}
_CODE = {id(types.CodeType), id(types.FunctionType)}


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


def _function(function: types.FunctionType) -> list[Edge]:
    code = function.__code__
    edges: list[Edge] = [
        (CLOSURE + name, value)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        for value in gc.get_referents(cell)  # empty for an unbound cell
    ]
    if function.__defaults__ or function.__kwdefaults__:
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = zip(positional, reversed(function.__defaults__ or ()), strict=False)
        keywords = (function.__kwdefaults__ or {}).copy().items()
        edges += [(DEFAULT + name, value) for name, value in (*defaults, *keywords)]
    return edges + attributes(function)


def _frame(frame: object) -> list[Edge]:
    """The variables of a finished frame, without their names."""
    return [(".<locals>", each) for each in gc.get_referents(frame) if id(type(each)) not in _CODE]


def _generator(frame_attribute: str) -> Members:
    def members(generator: Any) -> list[Edge]:
        frame = getattr(generator, frame_attribute)
        if frame is None:
            return []
        variables = read_generator(generator, frame_attribute)
        edges: list[Edge] = [(LOCALS + name, value) for name, value in variables.items()]
        # Then the stack, where a loop keeps its iterator. It is in the frame before 3.11.
        stack = (*_frame(generator), *_frame(frame))
        return edges + [edge for edge in stack if edge[1] is not frame]

    return members


def _thread_local(local: object) -> list[Edge]:
    """Every thread's attributes. They are in a table whose keys stand for the threads."""
    tables = [table.copy() for table in gc.get_referents(local) if type(table) is dict]
    return [
        edge
        for table in tables
        for thread, own in table.items()
        if type(thread) is not str and type(own) is dict
        for edge in named(own.copy())
    ]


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
    (types.GeneratorType, _generator("gi_frame")),
    (types.CoroutineType, _generator("cr_frame")),
    (types.AsyncGeneratorType, _generator("ag_frame")),
    (types.FrameType, _frame),
    (threading.local, _thread_local),
    (contextvars.ContextVar, lambda variable: [(UNNAMED, variable.get(None))]),
    (CACHED_FUNCTION, attributes),
    (io.BytesIO, attributes),  # its size includes the buffer, which is also a referent from 3.12
)


def members_for(cls: type) -> Members | None:
    """How to list the parts of an instance, besides the entries of a container."""
    for base, members in _SPECIAL:
        if derives(cls, base):
            return members
    fields = {
        name: member
        for base in (mro(cls) if derives(cls, tuple) else ())
        for name, member in class_dict(base).items()
        if type(member) is _TUPLE_FIELD
    } | slots(cls)
    if container_for(cls) is None and not is_pure_python(cls):
        return lambda obj: [*attributes(obj), *_hidden(obj)]
    if fields:
        steps = {f".{name}": member for name, member in fields.items()}
        return lambda obj: [*attributes(obj), *filled(obj, steps)]
    return attributes if dict_offset(cls) else None


def _hidden(obj: object) -> list[Edge]:
    own = instance_dict(obj)
    return [(UNNAMED, referent) for referent in gc.get_referents(obj) if referent is not own]


_cache_info = vars(CACHED_FUNCTION)["cache_info"]


def _sample_cache(function: Any, most: int) -> tuple[list[Edge], int]:
    """An unbounded cache keeps its results in one dict; a bounded one lists them directly."""
    found = [edge[1] for edge in _hidden(function) if not is_a(edge[1], type)]
    info = _cache_info(function)
    if info.maxsize is None:
        tables = [table for table in found if type(table) is dict]
        return DICT.sample(tables[0], most) if tables else ([], info.currsize)
    share = min(1.0, most / max(1, info.currsize))
    edges: list[Edge] = [(ANY_ITEM, item) for item in found[: int(len(found) * share)]]
    return edges, int(info.currsize * share)


FUNCTION_CACHE = Container(
    length=lambda function: int(_cache_info(function).currsize),
    sample=_sample_cache,
    capacity=lambda function: _cache_info(function).maxsize,
)
