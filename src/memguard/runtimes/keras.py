"""Keras layers, optimizers and variables, on any backend and in ``tf_keras``.

Types are recognised by name, so that looking at one Keras never imports the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from memguard.introspect import class_module, class_name, instance_dict, is_a, mro, own_attributes
from memguard.paths import UNNAMED
from memguard.runtimes.base import INERT, Edge, Reader, Role, Runtime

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
# On JAX the variables are empty during an epoch, and the model keeps the arrays in one dict.
_JAX_STATE = {
    "trainable_variables": Role.PARAMETER,
    "non_trainable_variables": Role.BUFFER,
    "optimizer_variables": Role.OPTIMIZER,
}


def _listed(attributes: dict[str, Any], name: str) -> list[Any]:
    value: Any = attributes.get(name)
    value = instance_dict(value).get("_storage", value)  # TensorFlow's wrapper is an empty list
    if is_a(value, tuple):
        return list(tuple.__iter__(value))
    return list.copy(value) if is_a(value, list) else []


def _value(variable: Any) -> Any:
    return instance_dict(variable).get("_value", variable)


def _members(owner: Any) -> Iterator[Edge]:
    attributes = own_attributes(owner)
    submodules = attributes.get("_modules")  # on torch, attributes that are layers live here
    if type(submodules) is dict:
        attributes |= submodules
    for name, member in attributes.items():
        if type(name) is str and name not in _BOOKKEEPING and not name.startswith("_self_"):
            yield f".{name}", _value(member) if _is_variable(type(member)) else member
    for role, _, member in (*_layer_state(owner), *_optimizer_state(owner)):
        if role is not Role.MODULE:
            yield UNNAMED, member
        elif type(label := instance_dict(member).get("name")) is str:
            yield f".get_layer({label!r})", member
        else:
            yield ".layers[*]", member


def _is_variable(cls: type) -> bool:
    return class_name(cls) == "Variable" and class_module(cls).startswith("keras.")


def _layer_state(layer: Any) -> Iterator[tuple[Role, str, object]]:
    attributes = instance_dict(layer)
    for name, role in _LAYER_STATE.items():
        for member in _listed(attributes, name):
            yield role, "", member if role is Role.MODULE else _value(member)
    if type(jax_state := attributes.get("_jax_state")) is dict:
        for name, role in _JAX_STATE.items():
            for array in _listed(jax_state, name):
                yield role, "", array


def _optimizer_state(optimizer: Any) -> Iterator[tuple[Role, str, object]]:
    for variable in _listed(instance_dict(optimizer), "_variables"):
        yield Role.OPTIMIZER, "", _value(variable)


_READERS = {
    "Layer": Reader(members=_members, state=_layer_state, model=True),
    "BaseOptimizer": Reader(members=_members, state=_optimizer_state, model=True),
    "_BaseOptimizer": Reader(members=_members, state=_optimizer_state, model=True),
    "Metric": Reader(members=_members),
    "Variable": Reader(members=lambda variable: [(UNNAMED, _value(variable))]),
    **dict.fromkeys(("DTypePolicy", "Initializer", "KerasTensor", "Node", "Tracker"), INERT),
}


class Keras(Runtime):
    def reader(self, cls: type) -> Reader | None:
        names = (
            class_name(base)
            for base in mro(cls)
            if class_module(base).startswith(("keras.", "tf_keras."))
        )
        return next((_READERS[name] for name in names if name in _READERS), None)


RUNTIME = Keras()
