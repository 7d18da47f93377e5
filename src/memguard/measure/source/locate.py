"""From a live holder to a search of the source: where it is stored into, and what restrains it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any

from memguard.interpreter.introspect import class_name, class_names, is_a, mro
from memguard.measure.source import live
from memguard.measure.source.holder import Sought
from memguard.measure.source.live import Trail
from memguard.measure.source.program import Program
from memguard.measure.source.registries import filling_calls
from memguard.measure.source.restraints import LiveFacts, find_usage
from memguard.measure.source.search import Store, find_store
from memguard.measure.user_code import is_user_class, is_user_file, methods
from memguard.measure.walk.fields import fields_in
from memguard.measure.walk.resolve import Resolver
from memguard.records import Phase, paths
from memguard.records.observations import Release, Restraint, Usage
from memguard.records.paths import Route


def usage_search(resolver: Resolver, route: Route, phase: Phase) -> Callable[[], Usage]:
    """A search of the user's files, to be run once the live objects are let go.

    The files that define the objects on the route come first.
    """
    trail = resolver.trail(route, most=8)
    holder, defining = _holder_in_source(resolver, route, trail)
    files = list(filter(is_user_file, dict.fromkeys([*defining, *resolver.roots.files()])))
    library_files = [f for f in (*defining[:1], *_files_of_owner(trail)) if not is_user_file(f)]
    library_owners = [name for obj in _owner(trail) for name in class_names(type(obj))]
    own_classes = [class_name(cls) for obj in trail[-1][:1] for cls in _user_classes(obj)]
    classes, has_only_arrays = live.contents(resolver, trail)
    fields = fields_in(resolver, trail[-1])
    calls = filling_calls(route, trail, classes)
    nearby = live.nearby(resolver, trail)
    container = LiveFacts(live.numbers(nearby), _is_list(route, trail))
    running = live.running(resolver, trail, nearby)

    def search() -> Usage:
        program = Program(files)
        store = find_store(program, holder, phase=phase, calls=calls, running=running)
        usage = find_usage(program, holder, store, container, running)
        restraints = usage.restraints + _caps(program, Sought((), classes=own_classes), container)
        if library_files and holder.names and not calls:
            inner = Sought(holder.names[-1:], library_owners, holder.scope)
            library = Program(library_files)
            restraints += _caps(library, inner, container, find_store(library, inner))
        return replace(
            usage,
            restraints=restraints,
            classes=classes,
            has_only_arrays=has_only_arrays,
            fields=fields,
        )

    return search


def _holder_in_source(resolver: Resolver, route: Route, trail: Trail) -> tuple[Sought, list[str]]:
    """What the source calls it, and the files that define what is on its route, nearest first."""
    files: list[str] = []
    owners: list[str] = []
    scope = resolver.roots.scopes.get(route[0])
    is_variable = len(route) == 1 or all(name != route[0] for name, _ in resolver.roots.reserved)
    is_in_a_method = len(route) > 1 and paths.names(route[:1]) == ["self"]
    first_name = int(is_in_a_method or not is_variable)  # the program has its own word for "model"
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
    steps = route[first_name:]
    names = paths.names(steps)
    attributes = paths.names(tuple(step for step in steps if step[:1] != "["))
    keys = [name for name in names if name not in attributes]
    return Sought([_as_written(name, owners) for name in names], owners, scope, keys), files


def _is_list(route: Route, trail: Trail) -> bool:
    last_named = max((n for n, step in enumerate(route) if paths.names((step,))), default=0)
    return any(is_a(obj, list) for obj in trail[last_named])


def _caps(
    program: Program, holder: Sought, container: LiveFacts, store: Store | None = None
) -> tuple[Restraint, ...]:
    """A buffer may have its cap in its own class, or in the library that it belongs to."""
    usage = find_usage(program, holder, store, container)
    return tuple(each for each in usage.restraints if each.release is Release.CAPS)


def _owner(trail: Trail) -> list[object]:
    """The nearest object above the holder that is no plain container."""
    above = (objects[0] for objects in reversed(trail[:-1]) if objects)
    return [obj for obj in above if not any(is_a(obj, base) for base in (list, dict, tuple))][:1]


def _files_of_owner(trail: Trail) -> list[str]:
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
