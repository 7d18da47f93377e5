"""Where walks start."""

from __future__ import annotations

import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from types import FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any

from memguard.interpreter import turns
from memguard.interpreter.introspect import class_module, class_name, instance_dict, is_a, mro
from memguard.measure import user_code
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.members import may_hold_data
from memguard.records.paths import LAST_ERROR, LOCALS
from memguard.runtimes.base import Edge

_WARNINGS_SEEN = "__warningregistry__"  # gains an entry for each distinct text
# What a shell calls its results beside ``Out``, each anew, and its own ways to the same objects.
_SECOND_NAME = re.compile(r"_\d*|_[io]h|get_ipython|exit|quit")


@dataclass(frozen=True)
class Subject:
    """The live objects of one fit. Made afresh for each measurement, and never kept."""

    model: object
    optimizers: Sequence[object] = ()
    callbacks: Sequence[object] = ()
    data: Sequence[Edge] = ()
    machinery: Sequence[Edge] = ()  # the framework's own objects, such as the Trainer
    companions: Sequence[object] = ()  # further models that are in use
    frames: Sequence[FrameType] = ()  # of one call, outermost first, which an error may have ended


class Roots:
    """The named starting points, in tiers. What two tiers can reach is charged to the first."""

    def __init__(self, subject: Subject, thread: int, catalogue: Catalogue) -> None:
        self.subject = subject
        self.scopes: dict[str, str] = {}  # the function that each local variable belongs to
        self.feeders = {name for name, _ in subject.data}
        # Outermost first, since a caller's name for an object is the one that lasts. Then those of
        # other threads, such as one that prefetches batches or writes results.
        own = [f for f in subject.frames if user_code.is_user_file(f.f_code.co_filename)]
        self._frames = own[::-1] or user_code.user_frames(thread)
        others = [user_code.user_frames(each) for each in _other_threads(thread)]
        self.frames = [frame for stack in (self._frames, *others) for frame in reversed(stack)]
        called = subject.frames[subject.frames.index(own[0]) :] if own else subject.frames
        in_libraries = [frame for frame in called if frame not in own]
        self.homes: dict[str, int] = {}  # the id of each local variable's frame
        self._namespaces = self._find_namespaces()
        primary: list[Edge] = [
            ("model", subject.model),
            *(("optimizer", optimizer) for optimizer in subject.optimizers),
            *((class_name(type(callback)), callback) for callback in subject.callbacks),
            *subject.data,
        ]
        module_level = list(self._globals())
        taken = {name for name, _ in (*primary, *module_level, *subject.machinery)}
        compiled = [edge for runtime in catalogue.runtimes for edge in runtime.compiled()]
        variables = [*module_level, *self._locals(self.frames, taken), *_last_error()]
        self.tiers = [
            primary,
            [edge for edge in variables if not _SECOND_NAME.fullmatch(edge[0])],
            [*subject.machinery, *compiled],
            [edge for edge in variables if _SECOND_NAME.fullmatch(edge[0])],
        ]
        self.tiers += (list(self._locals([frame], None)) for frame in in_libraries)
        self.frames += in_libraries
        # These keep their own name, also where an earlier tier leads to them.
        classes = [edge for edge in module_level if is_a(edge[1], type)]
        self.reserved = [*primary, *classes, *subject.machinery]

    def named(self, name: str) -> list[object]:
        """The objects behind a route's first step."""
        found = [obj for tier in self.tiers for label, obj in tier if label == name]
        found = found or [logger for label, logger in _loggers() if label == name]
        module, _, attribute = name.rpartition(".")
        namespace = instance_dict(sys.modules.get(module))
        return found or ([namespace[attribute]] if attribute in namespace else [])

    def files(self) -> list[str]:
        """The user's source files, those nearest to the fit first."""
        files = [frame.f_code.co_filename for frame in (*self._frames, *self.frames)]
        for namespace, _ in self._namespaces:
            files.append(namespace.get("__file__", ""))
            for value in list(namespace.values()):  # notebook cells are files of their own
                functions = user_code.methods(value) if is_a(value, type) else [value]
                files += [f.__code__.co_filename for f in functions if type(f) is FunctionType]
        known = (file for file in files if type(file) is str and file)
        return list(filter(user_code.is_user_file, dict.fromkeys(known)))

    def _find_namespaces(self) -> list[tuple[dict[str, Any], str]]:
        """The user's module globals, each with the prefix that its names get."""
        near = [frame.f_globals for frame in self._frames]
        for obj in (self.subject.model, *self.subject.callbacks):
            for cls in filter(user_code.is_user_class, mro(type(obj))):
                near += [
                    method.__globals__
                    for method in user_code.methods(cls)
                    if user_code.is_user_file(method.__code__.co_filename)
                ]
        found = {id(namespace): (namespace, "") for namespace in near}
        for module in user_code.user_modules():
            namespace = instance_dict(module)
            name = namespace.get("__name__")
            found.setdefault(id(namespace), (namespace, "" if name == "__main__" else f"{name}."))
        return list(found.values())

    def _globals(self) -> Iterator[Edge]:
        for namespace, prefix in self._namespaces:
            for name, value in _variables(namespace, _is_the_programs):
                yield prefix + name, value

    def _locals(self, frames: Sequence[FrameType], taken: set[str] | None) -> Iterator[Edge]:
        """With the function's name where theirs is ``taken``, which a library's always is."""
        for frame in frames:
            for name, value in read_locals(frame).items():
                function = frame.f_code.co_name
                label = f"{function}{LOCALS}{name}" if taken is None or name in taken else name
                if taken is not None:
                    taken.add(label)
                self.scopes[label], self.homes[label] = function, id(frame)
                if frame.f_code.co_flags & inspect.CO_GENERATOR:
                    self.feeders.add(label)
                yield label, value


def _last_error() -> list[Edge]:
    """An interactive shell keeps it, with every variable of the frames that it passed through."""
    error = vars(sys).get("last_traceback")
    if not is_a(error, TracebackType):
        return []
    frames = (frame for frame, _ in traceback.walk_tb(error))
    variables = [
        (LAST_ERROR + LOCALS + name, value)
        for frame in frames
        if user_code.is_user_file(frame.f_code.co_filename)
        for name, value in read_locals(frame).items()
    ]
    return [*variables, (LAST_ERROR, error)]


def _other_threads(thread: int) -> list[int]:
    if turns.others_can_wait():
        return [each for each in sys._current_frames() if each != thread]
    turns.note_skipped("other threads run without a GIL, so their local variables were not read")
    return []


def library_roots() -> list[Edge]:
    """Every global of every loaded module. A class goes by the module that defines it."""
    roots: list[Edge] = []
    reexported: list[Edge] = []
    for name, module in sys.modules.copy().items():
        if is_a(module, ModuleType) and name.partition(".")[0] != "memguard":
            variables = _variables(instance_dict(module), may_hold_data)
            # Sorted, so that an object with two names gets the same one in every version.
            for variable, value in sorted(variables, key=itemgetter(0)):
                is_foreign = is_a(value, type) and class_module(value) != name
                (reexported if is_foreign else roots).append((f"{name}.{variable}", value))
    return [*_loggers(), *roots, *reexported]


def native_roots(callbacks: Sequence[Any]) -> list[Edge]:
    """Those of the user's functions and methods that native code keeps, as ``atexit`` does."""
    functions = [each.__func__ if type(each) is MethodType else each for each in callbacks]
    return [
        (f"<registered {function.__qualname__}>", callback)
        for function, callback in zip(functions, callbacks, strict=True)
        if type(function) is FunctionType and user_code.is_user_file(function.__code__.co_filename)
    ]


def _loggers() -> list[Edge]:
    loggers = logging.Logger.manager.loggerDict.copy()
    return [
        (f"logging.getLogger({name!r})", logger)
        for name, logger in loggers.items()
        if type(name) is str and is_a(logger, logging.Logger)
    ]


def variable_of(obj: object, thread: int) -> str | None:
    """The name by which the user's innermost frame knows an object."""
    return next((name for name, value in visible_variables(thread) if value is obj), None)


def find_variable(name: str, thread: int) -> object:
    return next((value for known, value in visible_variables(thread) if known == name), None)


def visible_variables(thread: int) -> Iterator[Edge]:
    for frame in user_code.user_frames(thread):
        yield from read_locals(frame).items()
        yield from _variables(frame.f_globals, _is_the_programs)


def _variables(namespace: dict[str, Any], wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in list(dict.items(namespace))
        if wanted(value) and type(name) is str and (name[:2] != "__" or name == _WARNINGS_SEEN)
    ]


def _is_the_programs(value: Any) -> bool:
    """False for what an import brings in: modules, and libraries' classes."""
    return user_code.is_user_class(value) if is_a(value, type) else not is_a(value, ModuleType)
