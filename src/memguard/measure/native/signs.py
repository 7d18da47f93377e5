"""What is there to be seen of the usual causes of native growth, without tracing anything."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import psutil

from memguard.interpreter.introspect import (
    class_names,
    instance_dict,
)
from memguard.measure.source.names import last_name
from memguard.measure.source.program import Program
from memguard.measure.user_code import user_frames
from memguard.measure.walk.resolve import Resolver, resolving
from memguard.measure.walk.roots import Subject

Shape = tuple[int, ...]

_INFINITE, _UNKNOWN = -1, -2  # tf.data's cardinalities
_LONGEST_PIPELINE = 64


def process_counts() -> dict[str, int]:
    process, counts = psutil.Process(), {}
    with suppress(psutil.Error, AttributeError):  # Windows has no descriptors
        counts["threads"] = process.num_threads()
        counts["child processes"] = len(process.children())
        counts["open descriptors"] = process.num_fds()
    return counts


def active_profilers() -> Iterator[str]:
    """Each keeps every event in memory until it is stopped."""
    if _global("torch.autograd.profiler", "_is_profiler_enabled") is True:
        yield "torch's profiler"
    if _global("tensorflow.python.profiler.profiler_v2", "_profiler") is not None:
        yield "TensorFlow's profiler"
    jax_state = instance_dict(_global("jax._src.profiler", "_profile_state"))
    if jax_state.get("profile_session") is not None:
        yield "JAX's profiler"
    if _global("_tracemalloc", "is_tracing") and sys.modules["_tracemalloc"].is_tracing():
        yield "tracemalloc"


def variable_shapes(subject: Subject, thread: int) -> dict[str, Shape]:
    """Those of the tensors that the program's own variables name."""
    with resolving(subject, thread, "shapes") as resolver:
        return {
            name: array.shape(obj)
            for tier in resolver.roots.tiers
            for name, obj in tier
            if (array := resolver.catalogue.of(obj).reader.array)
        }


def loop_over_cycle(thread: int) -> tuple[str, str | None] | None:
    """The place and function of a running ``for ... in cycle(...)``, which no variable names."""
    running = [
        (frame.f_code.co_filename, frame.f_lineno)
        for frame in user_frames(thread)
        if "cycle" in frame.f_code.co_names
    ]
    for path, line in running:
        for file in Program([path]).mentioning("itertools"):
            if any(function.name == "cycle" for function in file.names.functions):
                continue  # the usual remedy, under the same name
            loops = [b for b in file.phases.blocks_around(line) if isinstance(b, ast.For)]
            parts = [part for loop in loops for part in ast.walk(loop.iter)]
            for node, scope in file.names.nodes:
                if isinstance(node, ast.Call) and last_name(node) == "cycle" and node in parts:
                    return f"{path}:{node.lineno}", scope.name
    return None


def tensorflow_recorders(subject: Subject, thread: int) -> tuple[bool, bool | None]:
    """Whether a persistent tape is in use, and whether a ``cache()`` has an endless input.

    The second is None for an input of unknown length.
    """
    if "tensorflow" not in sys.modules:
        return False, False
    with resolving(subject, thread, "signs") as resolver:
        has_tape, cached = _tapes_and_caches(resolver)
    cardinality = sys.modules["tensorflow"].raw_ops.DatasetCardinality
    lengths = {int(cardinality(input_dataset=handle)) for handle in cached}
    return has_tape, _INFINITE in lengths or (None if _UNKNOWN in lengths else False)


def _tapes_and_caches(resolver: Resolver) -> tuple[bool, list[object]]:
    variables = list(resolver.variables())
    has_tape, cached = False, dict[int, object]()
    for obj in chain(variables, resolver.sample_below(variables)):
        if _is_tensorflows(obj, "GradientTape"):
            tape = instance_dict(obj)
            has_tape |= tape.get("_persistent") is True and tape.get("_tape") is not None
        elif _is_tensorflows(obj, "DatasetV2"):
            cached |= {id(handle): handle for handle in _cached_inputs(obj)}
    return has_tape, list(cached.values())


def _cached_inputs(dataset: object) -> Iterator[object]:
    """The native handle of the input of each ``cache()`` in a pipeline that has no file."""
    for _ in range(_LONGEST_PIPELINE):
        stage = instance_dict(dataset)
        if _is_tensorflows(dataset, "CacheDataset") and _is_empty_text(stage.get("_filename")):
            handle = instance_dict(stage.get("_input_dataset")).get("_variant_tensor_attr")
            if _is_tensorflows(handle, "EagerTensor"):
                yield handle
        if (dataset := stage.get("_input_dataset")) is None:
            return


def _is_empty_text(tensor: Any) -> bool:
    return _is_tensorflows(tensor, "EagerTensor") and tensor.numpy() == b""


def _is_tensorflows(obj: object, name: str) -> bool:
    return name in class_names(type(obj), "tensorflow.")


def _global(module: str, name: str) -> object:
    return instance_dict(sys.modules.get(module)).get(name)
