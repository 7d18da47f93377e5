"""How to read each type that a walk meets, worked out once."""

from __future__ import annotations

import builtins
import ctypes
import importlib.machinery
import inspect
import io
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from memguard import runtimes
from memguard.interpreter import turns
from memguard.interpreter.introspect import (
    class_dict,
    class_module,
    class_name,
    class_package,
    derives,
    dict_offset,
    instance_dict,
    is_pure_python,
    is_static,
    mro,
)
from memguard.measure.user_code import adopted_packages, is_ours, is_user_class
from memguard.measure.walk import members
from memguard.measure.walk.containers import container_for
from memguard.records.paths import UNNAMED
from memguard.runtimes.base import INERT, Container, Edge, Reader

_PLAIN = Reader()
_FEEDER, _QUEUE = Reader(feeds=True), Reader(feeds=True, queues=True)
# By name, since a program that uses none of them need not import their modules.
_QUEUES = frozenset(
    ("queue.Queue", "_queue.SimpleQueue", "asyncio.queues.Queue", "multiprocessing.queues.Queue")
) | {f"multiprocessing.pool.{name}" for name in ("Pool", "IMapIterator")}
_QUEUES |= {"concurrent.futures._base.Executor"}
_NEVER_ENTERED = (
    types.ModuleType,
    types.CodeType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    weakref.ReferenceType,
    weakref.ProxyType,
    weakref.CallableProxyType,
    logging.Manager,
    ctypes.CDLL,
    inspect.Signature,
    inspect.Parameter,
    importlib.machinery.FileFinder,
)
_DECLARATIONS = frozenset(("typing", "typing_extensions", "_abc"))
# Their objects are values to the user, who never types the attributes that hold the data.
_VALUE_LIBRARIES = frozenset(("pandas", "PIL", "polars", "pyarrow", "scipy", "xarray"))
# The standard library's wrappers of native libraries, whose memory ``__sizeof__`` leaves out.
_STANDARD_WRAPPERS = frozenset(("_bz2", "_lzma", "_ssl", "mmap", "pyexpat", "sqlite3", "zlib"))
_HEADER = 16  # the collector's, in front of each object


@dataclass(frozen=True, slots=True)
class Layout:
    """Everything that a walk needs to know about one type."""

    cls: type
    name: str
    size: Callable[[Any], int]
    reader: Reader = _PLAIN
    container: Container | None = None
    members: members.Members | None = None
    native: bool = False
    user: bool = False
    leaf: bool = False  # it leads nowhere, and is too small to be a holder

    def edges(self, obj: object, most: int) -> list[Edge]:
        """Its members, and a sample of ``most`` entries."""
        edges = list(self.members(obj)) if self.members else []
        if self.container and most:
            edges += self.container.sample(obj, most)[0]
        return edges


class Catalogue:
    """Layouts by type. It refers to the user's classes, so it must not outlive its walk."""

    def __init__(self, *, library_classes: bool = False) -> None:
        self.runtimes = runtimes.loaded()
        self.turn = turns.Turn()
        self._library_classes = library_classes
        self._lasting = _lasting_layouts(len(self.runtimes), adopted_packages())
        self._layouts = self._lasting.copy()  # by id, since hashing a class asks its metaclass

    def of(self, obj: object) -> Layout:
        layout = self._layouts.get(id(type(obj)))
        if layout is None:
            layout = self._layouts[id(type(obj))] = self._work_out(type(obj))
            # A heap walk meets thousands of classes that no other walk will.
            if not self._library_classes and _lasts(layout):
                self._lasting[id(layout.cls)] = layout
        return layout

    @contextmanager
    def reading(self, task: str, seconds: float | None = None) -> Iterator[Catalogue]:
        """Make reading safe: no subclass hook runs, nor a finalizer, nor another thread."""
        with ExitStack() as stack:
            self.turn = stack.enter_context(turns.take_turn(task, seconds))
            for runtime in self.runtimes:
                stack.enter_context(runtime.reading())
            yield self

    def _work_out(self, cls: type) -> Layout:
        name, size = class_name(cls), _sizer(cls)
        reader = next(filter(None, (runtime.reader(cls) for runtime in self.runtimes)), None)
        package = class_package(cls)
        if reader is INERT or package in _DECLARATIONS or _is_never_entered(cls):
            return Layout(cls, name, size, leaf=True)
        if reader and (reader.array or reader.container or reader.members or reader.traces):
            user = is_user_class(cls)
            return Layout(
                cls, name, size, reader, reader.container, reader.members, reader.native, user
            )
        if any(map(is_ours, mro(cls))):
            return Layout(cls, name, lambda _: 0, leaf=True)
        if derives(cls, type):
            return Layout(
                cls, name, lambda _: 0, members=partial(_class_members, self._library_classes)
            )
        container = members.FUNCTION_CACHE if cls is members.CACHED_FUNCTION else container_for(cls)
        parts = members.members_for(cls)
        return Layout(
            cls,
            name,
            _with_attribute_table(size) if dict_offset(cls) and parts else size,
            reader or _standard_reader(cls),
            container,
            partial(_unnamed, parts) if parts and package in _VALUE_LIBRARIES else parts,
            native=container is None and _is_extension(cls),
            user=is_user_class(cls),
        )


@lru_cache(maxsize=1)
def _lasting_layouts(*_what_they_depend_on: int) -> dict[int, Layout]:
    return {}


def _lasts(layout: Layout) -> bool:
    """Whether a library keeps this class alive anyway, and every kind of walk reads it alike."""
    cls = layout.cls
    if derives(cls, type) or is_user_class(cls):
        return False
    namespace = instance_dict(sys.modules.get(class_module(cls)))
    return is_static(cls) or namespace.get(layout.name) is cls


def _standard_reader(cls: type) -> Reader:
    if any(f"{class_module(base)}.{class_name(base)}" in _QUEUES for base in mro(cls)):
        return _QUEUE
    return _FEEDER if cls is types.GeneratorType else _PLAIN


def _is_never_entered(cls: type) -> bool:
    return any(derives(cls, base) for base in _NEVER_ENTERED)


def _unnamed(parts: members.Members, obj: object) -> list[Edge]:
    return [(UNNAMED, part) for _, part in parts(obj)]


def _class_members(library_classes: bool, cls: type) -> list[Edge]:
    is_users = is_user_class(cls)
    if not is_users and (not library_classes or is_ours(cls)):
        return []
    bases = [(UNNAMED, base) for base in mro(cls)[1:2] if is_users]
    return [*members.class_attributes(cls, only_data=not is_users), *bases]


def _is_extension(cls: type) -> bool:
    """Whether instances come from a compiled library, and so may own memory that we cannot see."""
    return any(
        not is_pure_python(base)
        and (not _is_standard(base) or class_package(base) in _STANDARD_WRAPPERS)
        and all(map(is_pure_python, mro(base)[1:]))
        for base in mro(cls)[:-1]
    )


def _is_standard(cls: type) -> bool:
    module, name = class_module(cls), class_name(cls)
    if module == "builtins" and name[:1].isupper():
        # An extension's type that names no module, such as Pillow's pixels, also claims this one.
        return name in vars(builtins) or name in vars(types)
    return module.partition(".")[0] in sys.stdlib_module_names


def _sizer(cls: type) -> Callable[[Any], int]:
    """``sys.getsizeof`` by the nearest ``__sizeof__`` of the interpreter's own."""
    if derives(cls, io.StringIO):
        return _text_written
    for base in mro(cls):
        method = class_dict(base).get("__sizeof__")
        if type(method) is types.MethodDescriptorType and _is_standard(base):
            break
    else:
        method = object.__sizeof__
    if class_name(base) == "OrderedDict":
        method = dict.__sizeof__  # its own is no more exact, and slower
    return lambda obj: int(method(obj)) + _HEADER


def _with_attribute_table(size: Callable[[Any], int]) -> Callable[[Any], int]:
    return lambda obj: size(obj) + dict.__sizeof__(instance_dict(obj))


def _text_written(stream: io.StringIO) -> int:
    """Nothing reports a text stream's buffer, and ``getvalue`` would copy it."""
    try:
        return io.StringIO.tell(stream)
    except ValueError:  # closed
        return 0
