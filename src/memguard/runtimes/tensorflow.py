"""TensorFlow tensors, variables, traced functions and device allocators."""

from __future__ import annotations

import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import tensorflow as tf

from memguard.interpreter import turns
from memguard.interpreter.introspect import (
    class_names,
    derives,
    instance_dict,
    is_a,
)
from memguard.records import HOST
from memguard.records.paths import UNNAMED
from memguard.runtimes.base import (
    INERT,
    Array,
    Block,
    DeviceCounters,
    DeviceReader,
    Edge,
    Part,
    Pool,
    Reader,
    Role,
    Runtime,
    attributes,
    wrapping,
)
from memguard.runtimes.cuda_driver import uuid_of

_EAGER_TENSOR = getattr(tf.__internal__, "EagerTensor", type(None))
_STRING_HEADER = 24
_MOST_STRINGS = 100_000  # in a tensor whose text is measured; a larger one is a dataset


@cache
def _device(name: str) -> str:
    kind, _, index = name.rpartition("device:")[2].lower().partition(":")
    return HOST if kind in ("cpu", "") else f"{kind}:{index}"


def _item_size(dtype: Any) -> int:
    return 0 if dtype in (tf.resource, tf.variant) else int(dtype.size)


def _tensor_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape)


def _tensor_blocks(tensor: Any) -> Iterator[Block]:
    # A variable's handle has no size, and must not take the place of the variable's block.
    count = math.prod(_tensor_shape(tensor))
    size = (
        _text_size(tensor, count) if tensor.dtype is tf.string else count * _item_size(tensor.dtype)
    )
    if size:
        yield id(tensor), _device(tensor.backing_device), size


def _text_size(tensor: Any, count: int) -> int:
    if not 0 < count <= _MOST_STRINGS:
        return count * _STRING_HEADER
    turns.share_turn()
    return count * _STRING_HEADER + int(tf.raw_ops.StringLength(input=tensor).numpy().sum())


def _components(variable: Any) -> list[dict[str, Any]]:
    """The attributes of each real variable: one for each replica of a distributed one."""
    replicas = instance_dict(variable).get("_values")
    parts = map(instance_dict, replicas if type(replicas) is tuple else [variable])
    return [part for part in parts if type(part.get("_handle")) is _EAGER_TENSOR]


def _component_shape(component: dict[str, Any]) -> tuple[int, ...]:
    try:
        if None not in (shape := component["_shape"].as_list()):
            return tuple(shape)
    except ValueError:  # not even its rank is declared
        pass
    turns.share_turn()
    try:
        return tuple(tf.raw_ops.VariableShape(input=component["_handle"]).numpy().tolist())
    except tf.errors.OpError:  # not initialised yet
        return (0,)


def _variable_shape(variable: Any) -> tuple[int, ...]:
    components = _components(variable)
    return _component_shape(components[0]) if components else ()


def _variable_blocks(variable: Any) -> Iterator[Block]:
    for part in _components(variable):
        size = math.prod(_component_shape(part)) * _item_size(part["_dtype"])
        yield id(part["_handle"]), _device(part["_handle"].device), size


def _traces(function: Any) -> int:
    """A decorated method has one function for each instance, kept on the one in its class."""
    per_instance = instance_dict(function).get("_descriptor_cache", {})
    copies = list(getattr(per_instance, "data", {}).values())
    return sum(int(each.experimental_get_tracing_count()) for each in (function, *copies))


def _module_state(modules: list[Any]) -> Iterator[Part]:
    found: dict[Role, list[tuple[str, Any]]] = defaultdict(list)
    pending: list[tuple[str, Any]] = [edge for each in modules for edge in _public_members(each)]
    for step, value in pending:
        if is_a(value, tf.Variable):
            role = Role.PARAMETER if instance_dict(value).get("_trainable") else Role.BUFFER
            found[role].append((step, value))
        elif is_a(value, tf.Module):
            found[Role.MODULE].append((step, value))
        elif is_a(value, list) and list.__len__(value) <= 1000:
            pending += [(step, item) for item in list.copy(value) if not is_a(item, list)]
    for role, edges in found.items():
        yield Part(role, [value for _, value in edges], [step[1:] for step, _ in edges])


def _public_members(obj: Any) -> list[Edge]:
    """Attributes without the checkpoint bookkeeping, which is a second route to each of them."""
    return [edge for edge in attributes(obj) if not edge[0].startswith("._self_")]


def _dict_members(wrapper: Any) -> Iterator[Edge]:
    yield UNNAMED, wrapper.__wrapped__


def _tape_age(tape: Any) -> int:
    """The walks that have met this one with a recording, of which nothing tells the size."""
    key = id(tape)
    if instance_dict(tape).get("_tape") is None:
        _tapes.pop(key, None)
        return 0
    known, walks = _tapes.get(key) or (weakref.ref(tape, lambda _: _tapes.pop(key, None)), 0)
    _tapes[key] = known, walks + 1
    return walks


_tapes: dict[int, tuple[weakref.ref[Any], int]] = {}
_VARIABLE = Array(_variable_blocks, _variable_shape, overhead=1500)
_GRAPH = Reader(model=True, native=True, members=lambda _: ())
_READERS = (
    (_EAGER_TENSOR, Reader(array=Array(_tensor_blocks, _tensor_shape, overhead=600))),
    (tf.Variable, Reader(array=_VARIABLE)),
    (tf.Graph, _GRAPH),
    (tf.Operation, _GRAPH),
    (tf.Tensor, _GRAPH),  # a symbolic one, which keeps its graph alive
    (tf.types.experimental.ConcreteFunction, _GRAPH),
    (tf.GradientTape, Reader(native=True, age=_tape_age, members=lambda _: ())),
    (tf.Module, Reader(members=_public_members, state=_module_state, model=True)),
    *((cls, INERT) for cls in (tf.DType, tf.TensorShape, tf.TypeSpec, tf.distribute.Strategy)),
)
# Types that TensorFlow does not export.
_READERS_BY_NAME = {
    "Function": Reader(traces=_traces, members=wrapping("_python_function")),
    "ListWrapper": Reader(members=wrapping("_storage")),
    "_DictWrapper": Reader(members=_dict_members),
    "_TupleWrapper": Reader(members=_dict_members),
}


class TensorFlow(Runtime):
    def reader(self, cls: type) -> Reader | None:
        for base, reader in _READERS:
            if derives(cls, base):
                return reader
        ours = class_names(cls, "tensorflow.")
        return next((_READERS_BY_NAME[name] for name in ours if name in _READERS_BY_NAME), None)

    def device_readers(self) -> Iterator[DeviceReader]:
        if _started():
            for index, _ in enumerate(tf.config.list_logical_devices("GPU")):
                yield f"gpu:{index}", partial(_counters_of, index)

    def pool(self) -> Pool:
        """It has one with oneDNN, which is the default on recent x86 processors."""
        if not _started():
            return Pool()
        try:
            info = tf.config.experimental.get_memory_info("CPU:0")
        except ValueError:  # malloc sees each tensor
            return Pool()
        return Pool(info["current"], info["peak"])


def _counters_of(index: int) -> DeviceCounters:
    """It does not say how much of the card its pool has taken so far."""
    info = tf.config.experimental.get_memory_info(name := f"GPU:{index}")
    in_use, peak = info["current"], info["peak"]
    return DeviceCounters(in_use, None if peak else 0, peak, pool_sizes().get(name), _uuid(index))


@cache
def _uuid(index: int) -> str | None:
    """A card may be cut into several logical devices. Its name ends with CUDA's number for it."""
    cards = [
        int(card.name.rpartition(":")[2])
        for card in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(card) or [None]
    ]
    return uuid_of(cards[index]) if index < len(cards) else None


def _started() -> bool:
    """Whether the program has started the runtime. Listing devices would, and fix their setup."""
    contexts = sys.modules.get("tensorflow.python.eager.context")
    return bool(getattr(getattr(contexts, "_context", None), "_initialized", False))


@cache
def pool_sizes() -> dict[str, int]:
    """What each device's allocator may take, which stops short of the whole card.

    The one public way to ask, ``list_local_devices``, would make the devices a second time.
    """
    try:
        native: Any = sys.modules["tensorflow.python.pywrap_tfe"]
        sessions: Any = sys.modules["tensorflow.python.client.pywrap_tf_session"]
        context = sys.modules["tensorflow.python.eager.context"].context()
        devices = native.TFE_ContextListDevices(context._handle)
        try:
            return {
                native.TF_DeviceListName(devices, n).rpartition("device:")[2]: (
                    sessions.TF_DeviceListMemoryBytes(devices, n)
                )
                for n in range(native.TF_DeviceListCount(devices))
            }
        finally:
            native.TF_DeleteDeviceList(devices)
    except (KeyError, AttributeError):
        return {}


RUNTIME = TensorFlow()
