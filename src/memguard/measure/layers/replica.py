"""Throwaway copies of a layer that share no state with the live one.

``copy.deepcopy`` will not do. It fails on a tensor with a graph, saves and reloads a Keras layer,
keeps the user's hooks, and leaves closures pointing at the original.
"""

from __future__ import annotations

import copy
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from memguard.interpreter.introspect import (
    class_module,
    class_names,
    class_package,
    filled,
    instance_dict,
    is_a,
    slots,
)
from memguard.records.units import MIB, format_bytes

_MAX_BYTES = 512 * MIB
_MAX_OBJECTS = 500_000

_CONTAINERS: tuple[Any, ...] = (OrderedDict, defaultdict, dict, list, set, deque)
# Their objects are constants or machinery, apart from those that the ``_copy_*`` methods know.
_SHARED_PACKAGES = sys.stdlib_module_names | {"jax", "jaxlib", "memguard", "numpy", "tensorflow"}

# Attributes of a layer that lead to the user's hooks, the training loop or the other layers.
_EMPTIED = {
    *("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks"),
    *("_inbound_nodes", "_inbound_nodes_value", "_outbound_nodes", "_outbound_nodes_value"),
}
_DROPPED = {
    *("_compiled_call_impl", "_fabric", "_trainer"),
    *("_eval_data_handler", "_eval_epoch_iterator", "_jax_state"),
    *("predict_function", "test_function", "train_function", "train_tf_function"),
}
_DROPPED_CLASSES = {"BaseOptimizer", "_BaseOptimizer", "History", "Optimizer"}


class CannotCopyError(Exception):
    """There is no way to run the layer apart from the live model. The message says why."""


@contextmanager
def replicate(layer: Any) -> Iterator[Replicator]:
    replicator = Replicator()
    try:
        replicator.copy(layer)
        yield replicator
    finally:
        replicator.dispose()


class Replicator:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original is kept so its id stays its
        self._to_empty: list[Any] = []
        self._cells: list[CellType] = []
        self._bytes = 0

    def copy(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if id(value) not in self._copies:
            if len(self._copies) > _MAX_OBJECTS:
                raise CannotCopyError(f"it reaches over {_MAX_OBJECTS:,} objects")
            for copier in (self._copy_torch, self._copy_tensorflow, self._copy_numpy):
                if (twin := copier(value)) is not None:
                    return self._remember(value, twin)
            self._remember(value, self._copy_python(value))
        return self._copies[id(value)][1]

    def dispose(self) -> None:
        """Free the copy now: it has cycles, and the collector is not ours to run."""
        for container in self._to_empty:
            container.clear()
        for cell in self._cells:
            cell.cell_contents = None
        self._copies.clear()
        self._to_empty.clear()

    def _remember(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = value, twin
        return twin

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MAX_BYTES:
            raise CannotCopyError(f"it holds over {format_bytes(_MAX_BYTES)}")

    def _copy_torch(self, value: Any) -> Any:
        if not (torch := sys.modules.get("torch")):
            return None
        if class_module(type(value)).startswith("torch.distributed"):
            raise CannotCopyError("it is distributed")
        if is_a(value, torch.Tensor):
            self._spend(value.numel() * value.element_size())
            twin = value.detach().clone()
            if is_a(value, torch.nn.Parameter):
                return torch.nn.Parameter(twin, value.requires_grad)
            return twin
        if is_a(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if is_a(value, torch.jit.ScriptModule):  # its state is in C++
            return copy.deepcopy(value)
        if is_a(value, torch.nn.Module) and (source := compiled_source(value)) is not None:
            return self.copy(source)
        return None

    def _copy_tensorflow(self, value: Any) -> Any:
        if not (tf := sys.modules.get("tensorflow")):
            return None
        if not class_module(type(value)).startswith("tensorflow"):
            return None
        if is_a(value, tf.Variable):
            self._spend(value.shape.num_elements() * value.dtype.size)
            return tf.Variable(tf.convert_to_tensor(value), trainable=value.trainable)
        if is_a(value, tf.random.Generator):
            return tf.random.Generator.from_state(value.state.numpy(), value.algorithm)
        if is_a(value, tf.types.experimental.GenericFunction):  # its traces use the live variables
            return self.copy(value.python_function)
        if type(value).__name__ in ("_DictWrapper", "_TupleWrapper"):
            return self.copy(value.__wrapped__)
        return None

    def _copy_numpy(self, value: Any) -> Any:
        if not (numpy := sys.modules.get("numpy")):
            return None
        if is_a(value, numpy.ndarray):
            self._spend(value.nbytes)
            return value.copy()
        if class_module(type(value)).startswith("numpy.random") and not is_a(value, type):
            return copy.deepcopy(value)
        return None

    def _copy_python(self, value: Any) -> Any:
        cls = type(value)
        if cls is FunctionType:
            return self._copy_function(value)
        if cls is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if cls is partial:
            return partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if cls is weakref.ref and (target := value()) is not None:
            return weakref.ref(self.copy(target))
        if cls is random.Random:
            return copy.copy(value)
        if cls is tuple or (is_a(value, tuple) and hasattr(cls, "_fields")):
            return tuple.__new__(cls, map(self.copy, value))
        if container := next((base for base in _CONTAINERS if is_a(value, base)), None):
            return self._copy_container(value, container)
        if cls is SimpleNamespace:
            return self._copy_attributes(value, SimpleNamespace())
        if _DROPPED_CLASSES.intersection(class_names(cls)):
            return None
        is_layer = any(name in ("Layer", "Module") for name in class_names(cls))
        if _is_shared(cls) and not is_layer:
            return value
        try:
            twin: object = object.__new__(_without_finalizer(cls))
        except TypeError:  # a native object
            if is_layer:
                raise CannotCopyError("its state is in native code") from None
            return value
        return self._copy_attributes(value, twin)

    def _copy_container(self, value: Any, base: Any) -> Any:
        twin = self._copy_attributes(value, base.__new__(type(value)))
        if base is deque:
            deque.__init__(twin, (), value.maxlen)
        elif base is defaultdict:
            twin.default_factory = value.default_factory
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(twin, key, self.copy(item))
        else:
            items = [self.copy(item) for item in list(base.__iter__(value))]
            (base.update if base is set else base.extend)(twin, items)
        return twin

    def _copy_attributes(self, value: Any, twin: Any) -> Any:
        self._remember(value, twin)
        attributes = instance_dict(twin)
        self._to_empty.append(attributes)
        for name, item in list(instance_dict(value).items()):
            if name in _EMPTIED:
                attributes[name] = OrderedDict() if is_a(item, dict) else []
            else:
                attributes[name] = None if name in _DROPPED else self.copy(item)
        descriptors = slots(type(value))
        for name, item in filled(value, descriptors):
            descriptors[name].__set__(twin, self.copy(item))
        return twin

    def _copy_function(self, function: Any) -> Any:
        if not (function.__closure__ or function.__defaults__):
            return function
        originals = function.__closure__ or ()
        cells = tuple(CellType() for _ in originals)
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self._remember(function, twin)
        self._cells += cells
        vars(twin).update(vars(function))
        twin.__defaults__ = self.copy(function.__defaults__)
        twin.__kwdefaults__ = self.copy(function.__kwdefaults__)
        for original, cell in zip(originals, cells, strict=True):
            with suppress(ValueError):  # an empty cell
                cell.cell_contents = self.copy(original.cell_contents)
        return twin


def compiled_source(module: Any) -> Any:
    """The module inside a ``torch.compile`` wrapper, or ``None`` for any other module."""
    return instance_dict(module).get("_modules", {}).get("_orig_mod")


def _is_shared(cls: type) -> bool:
    # A functional Keras model finds its symbolic tensors by ``id``.
    if issubclass(cls, type | Enum) or "KerasTensor" in class_names(cls):
        return True
    package = class_package(cls)
    is_loop = "lightning" in package and cls.__name__ in ("Fabric", "Trainer")
    return is_loop or package in _SHARED_PACKAGES


def _without_finalizer(cls: type) -> type:
    """A copy's ``__del__`` would release the native handles that the original still uses."""
    return _muted(cls) if hasattr(cls, "__del__") else cls


@cache
def _muted(cls: type) -> type:
    return type(cls)(cls.__name__, (cls,), {"__del__": lambda self: None})
