"""Running the layers of Keras 3, on any backend, and of ``tf_keras`` on their own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

from memguard.interpreter.introspect import class_names, is_a
from memguard.measure.layers.calls import Call, Shape, describe, leaves
from memguard.measure.layers.torch_layers import run_backward, without_collectives

# For the dimensions that a model leaves open.
_BATCH_SIZE = 8
_LENGTH = 32

_Step = Callable[[], None]


def keras_of(model: object) -> Any:
    """The Keras package that a model belongs to, if any."""
    for name in ("keras", "tf_keras"):
        package = sys.modules.get(name)
        if package and is_a(model, package.layers.Layer):
            return package
    return None


class KerasLayers:
    def __init__(self, model: Any, training: bool) -> None:
        self._keras = keras_of(model)
        self._backend = self._keras.backend.backend()
        self._training = training
        self._uses_xla = bool(getattr(model, "jit_compile", False))
        is_eager = getattr(model, "run_eagerly", False) or self._backend == "torch"
        self._is_compiled = not is_eager
        self.remark = "eagerly" if is_eager else "compiled"

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        is_model = isinstance(layer, self._keras.Model)
        if {"Functional", "Sequential"}.isdisjoint(class_names(type(layer))):
            yield from self._attribute_layers(layer)
        for child in layer.layers if is_model else ():
            yield f".get_layer({child.name!r})", child

    def is_runnable(self, layer: Any) -> bool:
        return not isinstance(layer, self._keras.layers.InputLayer)

    def known_call(self, path: str, layer: Any) -> Call | None:
        for node in getattr(layer, "_inbound_nodes", ()):
            if hasattr(node, "arguments"):
                return self._describe(node.arguments.args, node.arguments.kwargs)
            return self._describe(node.call_args, node.call_kwargs)
        return None

    def guessed_call(self, layer: Any) -> Call | None:
        if getattr(layer, "inputs", None) and hasattr(layer, "input_shape"):
            inputs = layer.inputs if isinstance(layer, self._keras.Sequential) else [layer.input]
            return self._describe(inputs, {})
        if hasattr(layer, "save_spec") and (spec := layer.save_spec()):
            return self._describe(*spec)
        # Keras keeps the shapes that a layer was built for, but not the dtypes.
        shapes = getattr(layer, "_build_shapes_dict", None)
        return Call(tuple(map(_float_shapes, shapes.values()))) if shapes else None

    def tap(self, copy: Any, note: Callable[[Call | None], None]) -> None:
        call = copy.call

        @wraps(call)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            note(self._describe(args, kwargs))
            return call(*args, **kwargs)

        vars(copy)["call"] = tapped

    def run_once(self, copy: Any, call: Call) -> None:
        args, kwargs = call.fill(self._make)
        with self._alone():
            copy(*args, **kwargs, training=self._training)

    @contextmanager
    def prepare(self, copy: Any, call: Call) -> Iterator[_Step]:
        make_step = {
            "jax": self._jax_step,
            "tensorflow": self._tensorflow_step,
            "torch": self._torch_step,
        }[self._backend]
        with self._alone():
            yield make_step(copy, call)

    def _alone(self) -> AbstractContextManager[Any]:
        return without_collectives() if self._backend == "torch" else nullcontext()

    def _tensorflow_step(self, copy: Any, call: Call) -> _Step:
        tf = sys.modules["tensorflow"]
        tensors, rebuild = self._inputs(call)
        # Keras 3 wraps each tf.Variable, and tf_keras does not.
        weights = [w if isinstance(w, tf.Variable) else w.value for w in copy.trainable_weights]

        def run(*floats: Any) -> list[Any]:
            args, kwargs = rebuild(floats)
            with tf.GradientTape() if self._training else nullcontext() as tape:
                if tape:
                    tape.watch(floats)
                result = copy(*args, **kwargs, training=self._training)
            outputs = [x for x in leaves(result) if tf.is_tensor(x)]
            targets = [x for x in outputs if x.dtype.is_floating]
            # Whatever a graph does not return is pruned from it.
            return [
                outputs,
                tape.gradient(targets, [*floats, *weights]) if tape and targets else [],
            ]

        if self._is_compiled:
            # Calling the concrete function keeps TensorFlow from warning about retracing.
            run = tf.function(run, jit_compile=self._uses_xla).get_concrete_function(*tensors)

        def step() -> None:
            run(*tensors)

        return step

    def _jax_step(self, copy: Any, call: Call) -> _Step:
        jax = sys.modules["jax"]
        tensors, rebuild = self._inputs(call)
        weights = [variable.value for variable in copy.trainable_variables]
        state = [variable.value for variable in copy.non_trainable_variables]

        def forward(weights: Any, floats: Any, state: Any) -> Any:
            args, kwargs = rebuild(floats)
            variables = [*copy.trainable_variables, *copy.non_trainable_variables]
            with self._keras.StatelessScope(list(zip(variables, [*weights, *state], strict=True))):
                outputs = copy(*args, **kwargs, training=self._training)
            return sum(x.astype("float32").sum() for x in jax.tree.leaves(outputs))

        run = jax.value_and_grad(forward, argnums=(0, 1)) if self._training else forward
        compiled = jax.jit(run) if self._is_compiled else run

        def step() -> None:
            jax.block_until_ready(compiled(weights, tensors, state))

        return step

    def _torch_step(self, copy: Any, call: Call) -> _Step:
        torch = sys.modules["torch"]
        tensors, rebuild = self._inputs(call)

        def step() -> None:
            with torch.set_grad_enabled(self._training):
                args, kwargs = rebuild([x.detach().requires_grad_().clone() for x in tensors])
                run_backward(copy(*args, **kwargs, training=self._training))
            copy.zero_grad()

        return step

    def _inputs(self, call: Call) -> tuple[list[Any], Callable[[Any], Any]]:
        """The floating-point inputs, and a function that builds the arguments around them."""
        shapes = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Shape)]

        def rebuild(floats: Any) -> Any:
            rest = iter(floats)
            return call.fill(lambda x: next(rest) if "float" in x.dtype else self._make(x))

        return [self._make(shape) for shape in shapes if "float" in shape.dtype], rebuild

    def _make(self, shape: Shape) -> Any:
        numpy = sys.modules["numpy"]
        if "float" in shape.dtype:
            values = numpy.random.default_rng(0).random(shape.dims, dtype="float32")
        else:  # zero is a valid index into anything, and a mask should let everything through
            values = numpy.full(shape.dims, shape.dtype == "bool", dtype="int32")
        if self._backend == "tensorflow":
            return sys.modules["tensorflow"].cast(values, shape.dtype)
        return self._keras.ops.cast(self._keras.ops.convert_to_tensor(values), shape.dtype)

    def _describe(self, args: Any, kwargs: Any) -> Call | None:
        kwargs = {name: value for name, value in kwargs.items() if name != "training"}
        return describe(args, kwargs, _shape_of)

    def _attribute_layers(self, layer: Any) -> Iterator[tuple[str, Any]]:
        attributes = {**vars(layer), **vars(layer).get("_modules", {})}
        # Keras repeats every sublayer in private lists, so the user's own names go first.
        for name in sorted(attributes, key=lambda name: name.startswith("_")):
            if name not in ("_modules", "_metrics", "_self_tracked_trackables"):
                yield from self._layers_in(attributes[name], f".{name}")

    def _layers_in(self, value: Any, path: str) -> Iterator[tuple[str, Any]]:
        if is_a(value, self._keras.layers.Layer):
            if not is_a(value, self._keras.metrics.Metric):
                yield path, value
        elif isinstance(value, dict | list | tuple):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) in (int, str):
                    yield from self._layers_in(part, f"{path}[{key!r}]")


def _shape_of(value: Any) -> Shape | None:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return None
    dtype = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
    return Shape(_closed(value.shape), dtype)


def _closed(dims: Any) -> tuple[int, ...]:
    return tuple(
        (_LENGTH if axis else _BATCH_SIZE) if size is None else int(size)
        for axis, size in enumerate(dims)
    )


def _float_shapes(shapes: Any) -> Any:
    if shapes is None:
        return None
    if isinstance(shapes, dict):
        return {key: _float_shapes(part) for key, part in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return Shape(_closed(shapes), "float32")
    return [_float_shapes(part) for part in shapes]
