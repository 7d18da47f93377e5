"""From a live holder to a search of the source: where it is stored into, and what restrains it."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any

from memguard import paths
from memguard.introspect import class_name, is_a, mro
from memguard.measure.source import find_store, live
from memguard.measure.source.holder import Holder
from memguard.measure.source.program import Program
from memguard.measure.source.restraints import Container, find_usage
from memguard.measure.user_code import is_user_class, is_user_file, methods
from memguard.measure.walk.resolve import Resolver
from memguard.observations import Release, Usage
from memguard.paths import Route
from memguard.records import Phase

# Registries inside libraries, and the calls by which a program adds to them.
_FILLED_BY = {
    "_forward_hooks": ("register_forward_hook",),
    "_forward_pre_hooks": ("register_forward_pre_hook",),
    "_backward_hooks": ("register_full_backward_hook", "register_backward_hook", "register_hook"),
    "_post_accumulate_grad_hooks": ("register_post_accumulate_grad_hook",),
    "_global_forward_hooks": ("register_module_forward_hook",),
    "_global_forward_pre_hooks": ("register_module_forward_pre_hook",),
    "_gradient_registry": ("custom_gradient",),
    "__warningregistry__": ("warn",),
    "finalize": ("finalize",),
    "param_groups": ("add_param_group",),
    "Gcf": ("figure", "subplots", "subplot_mosaic"),
}
# The same for classes on or below the route. These come first: pruning fills a table of hooks.
_MADE_BY = {
    "itertools.cycle": ("cycle",),
    "torch.PruningContainer": (
        *("ModelPruning", "global_unstructured", "custom_from_mask", "l1_unstructured"),
        *("random_unstructured", "ln_structured", "random_structured"),
    ),
}
_COMPILED = re.compile(r"torch\.compile\((\w+)\)")
_LOGGING_CALLS = ("debug", "info", "warning", "error", "exception", "critical")


def usage_search(resolver: Resolver, route: Route, phase: Phase) -> Callable[[], Usage]:
    """A search of the user's files, to be run once the live objects are let go.

    The files that define the objects on the route come first.
    """
    files: list[str] = []
    owners: list[str] = []
    scope = resolver.roots.scopes.get(route[0])
    is_variable = len(route) == 1 or all(name != route[0] for name, _ in resolver.roots.reserved)
    first_name = 0 if is_variable else 1  # the program has its own word for "model"
    trail = resolver.trail(route, most=8)
    for depth, objects in enumerate(trail[:-1], start=1):
        for obj in objects[:1]:
            if function := next(filter(None, map(_function_of, objects[:2])), None):
                files.insert(0, function.__code__.co_filename)
                if route[depth].startswith((paths.CLOSURE, paths.DEFAULT)):
                    scope, owners, first_name = _home_of(function, route[depth]), [], depth
                elif route[depth] == ".keywords" and len(route) > depth + 1:
                    scope, owners, first_name = function.__code__.co_name, [], depth + 1
            elif type(obj) is GeneratorType and route[depth].startswith(paths.LOCALS):
                files.insert(0, obj.gi_code.co_filename)
                scope, owners, first_name = obj.gi_code.co_name, [], depth
            elif classes := _user_classes(obj):
                scope, owners = None, list(map(class_name, classes))
                files[:0] = [m.__code__.co_filename for cls in classes for m in methods(cls)]
    # A library's own buffer has its cap in the library, though the user cannot change that line.
    library_files = [
        file for file in (*files[:1], *_files_of_owner(trail)) if not is_user_file(file)
    ]
    files = list(filter(is_user_file, dict.fromkeys([*files, *resolver.roots.files()])))
    words = {word for step in route for word in step.split(".")}
    calls = [call for name in words & _FILLED_BY.keys() for call in _FILLED_BY[name]]
    classes_held, has_only_arrays = live.contents(resolver, trail)
    calls = [call for cls in classes_held & _MADE_BY.keys() for call in _MADE_BY[cls]] or calls
    if any(is_a(obj, logging.Logger) for objects in trail for obj in objects):
        calls += _LOGGING_CALLS
    if compiled := _COMPILED.fullmatch(route[0]):
        calls.append(compiled[1])
    names = [_as_written(name, owners) for name in paths.names(route[first_name:])]
    attributes = paths.names(tuple(step for step in route[first_name:] if step[:1] != "["))
    keys = [name for name in paths.names(route[first_name:]) if name not in attributes]
    last_named = max((n for n, step in enumerate(route) if paths.names((step,))), default=0)
    is_list = any(is_a(obj, list) for obj in trail[last_named])
    container = Container(live.numbers(resolver, trail), is_list)
    running = live.running(resolver, trail)
    library_owners = [class_name(cls) for obj in _owner(trail) for cls in mro(type(obj))]

    def search() -> Usage:
        program = Program(files)
        store = find_store(
            program,
            names,
            owners=owners,
            scope=scope,
            phase=phase,
            calls=calls,
            keys=keys,
            running=running,
        )
        usage = find_usage(program, Holder(names, owners, scope, keys), store, container)
        usage = replace(usage, classes=classes_held, has_only_arrays=has_only_arrays)
        if not library_files or not names or calls:
            return usage
        program, inner = Program(library_files), names[-1:]
        inner_store = find_store(program, inner, owners=library_owners, scope=scope)
        theirs = find_usage(program, Holder(inner, library_owners, scope), inner_store, container)
        caps = (each for each in theirs.restraints if each.release is Release.CAPS)
        return replace(usage, restraints=(*usage.restraints, *caps))

    return search


def _owner(trail: list[list[object]]) -> list[object]:
    """The nearest object above the holder that is no plain container."""
    above = (objects[0] for objects in reversed(trail[:-1]) if objects)
    return [obj for obj in above if not any(is_a(obj, base) for base in (list, dict, tuple))][:1]


def _files_of_owner(trail: list[list[object]]) -> list[str]:
    classes = [cls for obj in _owner(trail) for cls in mro(type(obj))[:2]]
    return list(dict.fromkeys(m.__code__.co_filename for cls in classes for m in methods(cls)))[:2]


def _function_of(obj: Any) -> FunctionType | None:
    function = obj.func if type(obj) is partial else obj
    return function if type(function) is FunctionType else None


def _as_written(name: str, owners: list[str]) -> str:
    """``__rows`` for ``_Meter__rows``."""
    prefixes = (f"_{owner.lstrip('_')}" for owner in owners)
    return next((name.removeprefix(p) for p in prefixes if name.startswith(f"{p}__")), name)


def _user_classes(obj: Any) -> list[type]:
    """For a class its subclasses too, whose methods reach its attributes through ``self``."""
    classes = [*mro(obj), *type.__subclasses__(obj)] if is_a(obj, type) else mro(type(obj))
    return list(filter(is_user_class, classes))


def _home_of(function: FunctionType, step: str) -> str:
    """The function that a default or closure variable belongs to. Its other closures share it."""
    qualified = getattr(function.__code__, "co_qualname", function.__qualname__)
    outer, is_nested, _ = qualified.rpartition(paths.LOCALS)
    is_closure = is_nested and step.startswith(paths.CLOSURE)
    return outer.rpartition(".")[2] if is_closure else function.__code__.co_name
