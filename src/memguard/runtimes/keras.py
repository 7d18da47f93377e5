"""Keras layers, optimizers and variables, on any backend and in ``tf_keras``.

Types are recognised by name, so that looking at one Keras never imports the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

from memguard.interpreter.introspect import (
    by_type,
    class_module,
    class_name,
    class_names,
    instance_dict,
    instance_dicts,
    is_a,
    own_attributes,
)
from memguard.records.paths import UNNAMED
from memguard.runtimes.base import INERT, Edge, Part, Reader, Role, Runtime, holds_nothing

# Keras' own bookkeeping: second routes to layers and variables, and the symbolic graph.
_BOOKKEEPING = frozenset(
    """
    _auto_config _build_shapes_dict _call_context_args _call_has_context_arg _call_signature
    _compile_config _compiled_trainable_state _dtype_policy _functional _inbound_nodes _input_spec
    _jax_state _layers _loss_ids _nodes _nodes_by_depth _non_trainable_variables _operations
    _operations_by_depth _outbound_nodes _torch_params _tracked _tracker _trainable_variables
    _trainable_variables_indices _variables build call_signature_parameters
    _inbound_nodes_value _outbound_nodes_value _network_nodes _layer_call_argspecs
    _non_trainable_weights _trainable_weights _modules _parameters _buffers
    """.split()  # noqa: SIM905
)
_LAYER_STATE = {
    "_trainable_variables": Role.PARAMETER,
    "_non_trainable_variables": Role.BUFFER,
    "_trainable_weights": Role.PARAMETER,
    "_non_trainable_weights": Role.BUFFER,
    "_layers": Role.MODULE,
    "_self_tracked_trackables": Role.MODULE,
}
_MANY = 8  # layers of one type, from which it pays to read them together
_OWNED = {**_LAYER_STATE, "_variables": Role.OPTIMIZER}
# On JAX the variables are empty during an epoch, and the model keeps the arrays in one dict.
_JAX_STATE = {
    "trainable_variables": Role.PARAMETER,
    "non_trainable_variables": Role.BUFFER,
    "optimizer_variables": Role.OPTIMIZER,
}


def _listed(tables: list[dict[str, Any]], name: str) -> list[Any]:
    """The entries of the list that each table has under ``name``."""
    entries: list[Any] = []
    for value in map(dict.get, tables, repeat(name)):
        if type(value) is list:
            entries += value
        elif value is not None:  # TensorFlow's wrapper is itself an empty list
            stored = instance_dict(value).get("_storage", value)
            if is_a(stored, list):
                entries += list.copy(stored)
            elif is_a(stored, tuple):
                entries += tuple.__iter__(stored)
    return entries


def _values(variables: list[Any]) -> list[Any]:
    """The backend's tensors. In ``tf_keras`` a variable is one itself."""
    return [
        value
        for group in by_type(variables)
        for value in map(dict.get, instance_dicts(group), repeat("_value"), group)
    ]


def _members(owner: Any) -> list[Edge]:
    attributes = own_attributes(owner)
    submodules = attributes.get("_modules")  # on torch, attributes that are layers live here
    if type(submodules) is dict:
        attributes |= submodules
    edges: list[Edge] = []
    for name, member in attributes.items():
        kind = type(member)
        if type(name) is not str or not (step := _step(name)) or holds_nothing(member):
            continue
        if (type_name := class_name(kind)) == "TrackedList" and _is_keras(kind):
            if list.__len__(member):
                edges.append((step, member))
        else:
            is_variable = type_name == "Variable" and _is_keras(kind)
            edges.append((step, _value(member) if is_variable else member))
    for name, role in _OWNED.items():
        members = _listed([attributes], name) if name in attributes else []
        if members and role is Role.MODULE:
            edges += zip(map(_step_to_layer, members), members, strict=True)
        elif members:
            edges += zip(repeat(UNNAMED), _values(members))
    if "_jax_state" in attributes:
        edges += [(UNNAMED, each) for part in _jax_state([attributes]) for each in part.objects]
    return edges


def _step_to_layer(layer: Any) -> str:
    label = instance_dict(layer).get("name")
    return f".get_layer({label!r})" if type(label) is str else ".layers[*]"


def _is_keras(cls: type) -> bool:
    return class_module(cls).startswith("keras.")


@lru_cache(maxsize=1024)
def _step(attribute: str) -> str | None:
    return None if attribute in _BOOKKEEPING or attribute.startswith("_self_") else f".{attribute}"


def _value(variable: Any) -> Any:
    return instance_dict(variable).get("_value", variable)


def _layer_state(layers: list[Any]) -> Iterator[Part]:
    attributes = instance_dicts(layers)
    for name, role in _LAYER_STATE.items():
        members = _listed(attributes, name)
        yield Part(role, members if role is Role.MODULE else _values(members))
    yield from _jax_state(attributes)
    if len(layers) >= _MANY and _hold_only_weights(attributes):
        yield Part(Role.PARAMETER, [], shells=layers[1:])  # the first leads to what all share


def _hold_only_weights(layers: list[dict[str, Any]]) -> bool:
    """Whether all have only trained variables, settings, and what the first of them has too.

    One attribute is read of all at once, which is far quicker than each layer in turn.
    """
    others = (name for name, role in _OWNED.items() if role is not Role.PARAMETER)
    if any(_listed(layers, name) for name in others) or any(
        map(dict.get, layers, repeat("_modules"))
    ):
        return False
    names = set(chain.from_iterable(layers))
    weights = set(map(id, _listed(layers, "_trainable_variables")))
    return "_jax_state" not in names and all(
        _is_no_data(list(map(dict.get, layers, repeat(name))), weights)
        for name in names
        if type(name) is str and _step(name)
    )


def _is_no_data(column: list[Any], weights: set[int]) -> bool:
    unlike = set(map(id, column)) - weights - {id(column[0])}
    for group in by_type([each for each in column if id(each) in unlike]) if unlike else ():
        kind = type(group[0])
        if is_a(group[0], list) and _is_keras(kind):
            is_empty = not any(map(list.__len__, group))
        else:
            is_empty = RUNTIME.reader(kind) is INERT or all(map(holds_nothing, group))
        if not is_empty:
            return False
    return True


def _jax_state(attributes: list[dict[str, Any]]) -> Iterator[Part]:
    found = map(dict.get, attributes, repeat("_jax_state"))
    tables = [table for table in found if type(table) is dict]
    return (Part(role, _listed(tables, name)) for name, role in _JAX_STATE.items())


def _optimizer_state(optimizers: list[Any]) -> Iterator[Part]:
    variables = _listed(instance_dicts(optimizers), "_variables")
    yield Part(Role.OPTIMIZER, _values(variables), shells=variables)


def _parameters_of(optimizer: Any) -> list[Any]:
    return _values(_listed([instance_dict(optimizer)], "_trainable_variables"))


_OPTIMIZER = Reader(members=_members, state=_optimizer_state, model=True, trains=_parameters_of)
_READERS = {
    "Layer": Reader(members=_members, state=_layer_state, model=True),
    "BaseOptimizer": _OPTIMIZER,
    "_BaseOptimizer": _OPTIMIZER,
    "PyDataset": Reader(feeds=True),
    "Metric": Reader(members=_members),
    "Variable": Reader(members=lambda variable: [(UNNAMED, _value(variable))]),
    **dict.fromkeys(("DTypePolicy", "Initializer", "KerasTensor", "Node", "Tracker"), INERT),
}


class Keras(Runtime):
    def reader(self, cls: type) -> Reader | None:
        names = class_names(cls, ("keras.", "tf_keras."))
        return next((_READERS[name] for name in names if name in _READERS), None)


RUNTIME = Keras()
