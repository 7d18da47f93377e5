"""Where walks start."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from types import FrameType, FunctionType, ModuleType
from typing import Any

from memguard.introspect import class_module, class_name, instance_dict, is_a, mro
from memguard.measure import user_code
from memguard.measure.catalogue import Catalogue
from memguard.measure.frame_locals import read_locals
from memguard.measure.members import may_hold_data
from memguard.paths import LOCALS
from memguard.runtimes.base import Edge

_FUNCTION_FRAME = 0x1  # CO_OPTIMIZED; other frames keep their variables in a namespace


@dataclass(frozen=True)
class Subject:
    """The live objects of one fit. Made afresh for each measurement, and never kept."""

    model: object
    optimizers: Sequence[object] = ()
    callbacks: Sequence[object] = ()
    data: Sequence[Edge] = ()
    machinery: Sequence[Edge] = ()  # the framework's own objects, such as the Trainer


class Roots:
    """The named starting points, in tiers. What two tiers can reach is charged to the first."""

    def __init__(self, subject: Subject, thread: int, catalogue: Catalogue) -> None:
        self.subject = subject
        self.scopes: dict[str, str] = {}  # the function that each local variable belongs to
        self._frames = user_code.user_frames(thread)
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
        self.tiers = [
            primary,
            [*module_level, *self._locals(taken)],
            [*subject.machinery, *compiled],
        ]
        # These keep their own name, also where an earlier tier leads to them.
        classes = [edge for edge in module_level if is_a(edge[1], type)]
        self.reserved = [*primary, *classes, *subject.machinery]

    def named(self, name: str) -> list[object]:
        """The objects behind a route's first step."""
        found = [obj for tier in self.tiers for label, obj in tier if label == name]
        module, _, attribute = name.rpartition(".")
        namespace = instance_dict(sys.modules.get(module))
        return found or ([namespace[attribute]] if attribute in namespace else [])

    def files(self) -> list[str]:
        """The user's source files, those nearest to the fit first."""
        files = [frame.f_code.co_filename for frame in self._frames]
        for namespace, _ in self._namespaces:
            files.append(namespace.get("__file__", ""))
            for value in list(namespace.values()):  # notebook cells are files of their own
                functions = user_code.methods(value) if is_a(value, type) else [value]
                files += [f.__code__.co_filename for f in functions if type(f) is FunctionType]
        known = (file for file in files if file and type(file) is str)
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
            for name, value in _variables(namespace):
                if not _is_imported(value):
                    yield prefix + name, value

    def _locals(self, taken: set[str]) -> Iterator[Edge]:
        # Outermost first: a caller's name for an object is the one that lasts.
        for frame in reversed(self._frames):
            for name, value in _frame_variables(frame).items():
                function = frame.f_code.co_name
                label = f"{function}{LOCALS}{name}" if name in taken else name
                taken.add(label)
                self.scopes[label] = function
                yield label, value


def library_roots() -> list[Edge]:
    """Every global of every loaded module. A class goes by the module that defines it."""
    roots: list[Edge] = []
    for name, module in sys.modules.copy().items():
        if is_a(module, ModuleType) and name.partition(".")[0] not in ("memguard", "linecache"):
            variables = _variables(instance_dict(module))
            # Sorted, so that an object with two names gets the same one in every version.
            for variable, value in sorted(variables, key=itemgetter(0)):
                if may_hold_data(value):
                    roots.append((f"{name}.{variable}", value))
    return sorted(roots, key=lambda root: _is_reexported(*root))


def variable_of(obj: object, thread: int) -> str | None:
    """The name by which the user's innermost frame knows an object."""
    return next((name for name, value in _visible(thread) if value is obj), None)


def find_variable(name: str, thread: int) -> object:
    return next((value for known, value in _visible(thread) if known == name), None)


def _visible(thread: int) -> Iterator[Edge]:
    for frame in user_code.user_frames(thread):
        yield from _frame_variables(frame).items()
        yield from _variables(frame.f_globals)


def _is_reexported(label: str, value: Any) -> bool:
    return is_a(value, type) and class_module(value) != label.rpartition(".")[0]


def _variables(namespace: dict[str, Any]) -> list[Edge]:
    return [
        (name, value)
        for name, value in list(dict.items(namespace))
        if type(name) is str and name[:2] != "__" and not is_a(value, ModuleType)
    ]


def _is_imported(value: Any) -> bool:
    return is_a(value, type) and not user_code.is_user_class(value)


def _frame_variables(frame: FrameType) -> dict[str, object]:
    return read_locals(frame) if frame.f_code.co_flags & _FUNCTION_FRAME else {}
