"""Letting TensorFlow's gradient registry forget the graphs that the program has dropped.

``tf.custom_gradient``, which Keras' optimizers also use, files a closure in a global registry
at every trace and never removes it. Deleting the entry would break the gradients of a live
function. So the closure is handed to the graphs that need it, and the registry keeps a weak
stand-in: closure and graph then die together.
"""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from memguard.fixes.base import Attempt
from memguard.interpreter.introspect import is_a
from memguard.measure.walk.tracked import instances_of
from memguard.records.units import counted

_Gradient = Callable[..., Any]

_OPS = "tensorflow.python.framework.ops"
_ENTRY_PREFIX = "CustomGradient-"
_FUNCTION_KEY = "type"
_CLOSURE_MODULE = "tensorflow.python.ops.custom_gradient"
_CLOSURE_PARTS = (types.CellType, tuple, list, dict)
_MOST_CLOSURE_PARTS = 10_000

_weakened: dict[str, weakref.ref[_Gradient]] = {}
_ownerless: set[str] = set()


def obstacle() -> str | None:
    if (ops := sys.modules.get(_OPS)) is None:
        return "tensorflow is not imported"
    if _registry_entries(ops) is None:
        return "this version of tensorflow has an unknown gradient registry"
    return "a function is being traced" if ops.inside_function() else None


def weaken() -> Attempt:
    """Weaken the entries filed since the last call. The next collection frees the dead graphs."""
    if reason := obstacle():
        return Attempt(False, reason)
    ops = sys.modules[_OPS]
    entries = _registry_entries(ops) or {}
    _forget_dead(entries)
    closures = _new_closures(entries)
    users = _graphs_by_gradient(ops) if closures else {}
    count = 0
    for name, closure in closures.items():
        # A finished graph is stripped of its operations, but a closure can still pin the rest.
        graphs = [*users.get(name, ()), *_captured_graphs(closure, ops)]
        if not graphs:
            _ownerless.add(name)
            continue
        for graph in graphs:
            for owner in _with_outer_functions(graph):
                setattr(owner, f"_memguard_{name}", closure)
        _weakened[name] = weakref.ref(closure)
        entries[name][_FUNCTION_KEY] = _stand_in(name, closure)
        count += 1
    if not count:
        return Attempt(False, "the gradient registry has no new entry that belongs to a graph")
    return Attempt(True, f"made {counted(count, 'entry')} of the gradient registry weak")


def _registry_entries(ops: Any) -> dict[str, dict[str, Any]] | None:
    """The registry's own table, if it and the graph classes are laid out as expected."""
    registry: Any = getattr(ops, "_gradient_registry", None)
    entries = getattr(registry, "_registry", None)
    needed = ("Graph", "SymbolicTensor", "inside_function")
    if type(entries) is not dict or not all(hasattr(ops, name) for name in needed):
        return None
    known = entries.get("Identity")
    if type(known) is not dict or known.get(_FUNCTION_KEY) is not registry.lookup("Identity"):
        return None
    return entries


def _forget_dead(entries: dict[str, dict[str, Any]]) -> None:
    for name in [name for name, closure in _weakened.items() if closure() is None]:
        del _weakened[name]
        entries.pop(name, None)


def _new_closures(entries: dict[str, dict[str, Any]]) -> dict[str, _Gradient]:
    """What ``tf.custom_gradient`` filed. A loaded SavedModel's entries share the prefix."""
    return {
        name: entry[_FUNCTION_KEY]
        for name, entry in entries.copy().items()
        if name.startswith(_ENTRY_PREFIX)
        and name not in _weakened
        and name not in _ownerless
        and type(entry[_FUNCTION_KEY]) is types.FunctionType
        and entry[_FUNCTION_KEY].__module__ == _CLOSURE_MODULE
    }


def _graphs_by_gradient(ops: Any) -> dict[str, list[Any]]:
    """The graphs with an operation that will look each entry up. TensorFlow keeps no list."""
    users = defaultdict(list)
    for graph in instances_of(ops.Graph):
        for operation in graph.get_operations():
            if operation.type == "IdentityN" and "_gradient_op_type" in operation.node_def.attr:
                users[operation.get_attr("_gradient_op_type").decode()].append(graph)
    return users


def _captured_graphs(closure: _Gradient, ops: Any) -> Iterator[Any]:
    seen: set[int] = set()
    pending: list[Any] = [closure]
    while pending and len(seen) < _MOST_CLOSURE_PARTS:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if is_a(part, ops.SymbolicTensor):
            yield part.graph
        elif is_a(part, types.FunctionType):
            pending += [part.__closure__, part.__defaults__]
        elif any(is_a(part, cls) for cls in _CLOSURE_PARTS):
            pending += gc.get_referents(part)


def _with_outer_functions(graph: Any) -> Iterator[Any]:
    """An outer function can rebuild a branch or a loop body from its serialised form."""
    yield graph
    while (graph := getattr(graph, "outer_graph", None)) is not None and graph.building_function:
        yield graph


def _stand_in(name: str, closure: _Gradient) -> _Gradient:
    reference = weakref.ref(closure)

    def gradient(operation: Any, *upstream: Any) -> Any:
        target = reference()
        if target is None:
            raise LookupError(f"the graph that defined the gradient {name} no longer exists")
        return target(operation, *upstream)

    # SavedModel traces the entry, and AutoGraph goes by the module in leaving it as it is.
    gradient.__module__, gradient.__name__ = closure.__module__, closure.__name__
    return gradient
