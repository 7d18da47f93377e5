"""Bringing data whose position cannot be saved, such as ``tf.data``, to a later epoch."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from memguard.interpreter.introspect import class_name
from memguard.measure.walk.tracked import instances_of

_STATEFUL = ("Random", "Truncated", "ParameterizedTruncated", "Multinomial", "SampleDistorted")


def outlasts_an_epoch(call: Mapping[str, Any]) -> bool:
    """Given the variables of ``fit``: whether one iterator goes on from each epoch to the next."""
    return call.get("steps_per_epoch") is not None


def adapter_of(call: Mapping[str, Any]) -> Any:
    return getattr(call.get("epoch_iterator"), "data_adapter", None)


def wind(call: Mapping[str, Any], epochs: int, *, draws_in_graph: bool) -> None:
    """Begin the data once for each epoch, which reshuffles it, and read on only if that matters."""
    passes = call["epoch_iterator"]
    if not (outlasts_an_epoch(call) or class_name(type(adapter_of(call))) == "TFDatasetAdapter"):
        return
    for _ in range(epochs):
        reads_all = outlasts_an_epoch(call) or draws_in_graph or passes.num_batches is None
        with passes.catch_stop_iteration():
            for number, (*_, batches) in enumerate(passes._enumerate_iterator()):
                for _ in range(passes.steps_per_execution * (reads_all or number == 0)):
                    next(batches)


def is_seeded() -> bool:
    context = sys.modules.get("tensorflow.python.eager.context")
    return context is not None and context.global_seed() is not None


def draws_in_the_step() -> bool:
    return any(not name.startswith("Dataset") for name in seeded_random_graphs())


def seeded_random_graphs() -> list[str]:
    """The traced functions with a ``tf.random`` operator whose numbers would begin again."""
    tf = sys.modules.get("tensorflow")
    graphs = instances_of(tf.Graph) if tf else []
    return [getattr(g, "name", "") for g in graphs if any(map(_is_seeded, g.get_operations()))]


def _is_seeded(operation: Any) -> bool:
    attributes = operation.node_def.attr if operation.type.startswith(_STATEFUL) else {}
    return any(name in attributes and attributes[name].i for name in ("seed", "seed2"))
