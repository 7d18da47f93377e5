"""The call of ``fit``, ``evaluate`` or ``predict`` that a hook is running inside.

Keras tells a callback neither its siblings nor the data, so both are read from that call's frame.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from memguard.guard.fit import Fit
from memguard.integrations.ranks import torch_ranks
from memguard.interpreter.introspect import class_name, instance_dict, package_of
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.roots import Subject


def variables(entries: tuple[str, ...] = ("fit", "evaluate", "predict")) -> Mapping[str, object]:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name in entries and package_of(frame) in ("keras", "tf_keras"):
            return read_locals(frame)
    return {}


def callbacks_in(call: Mapping[str, object]) -> Sequence[Any]:
    """Given the call's variables, once Keras has built its list."""
    return getattr(call.get("callbacks"), "callbacks", ())


def describe(model: Any, params: Mapping[str, Any], *, task: str) -> Fit:
    found = variables()
    model_reference = weakref.ref(model)
    siblings = _weakly(*callbacks_in(found))
    sources = _weakly(found.get("x"), found.get("validation_data"))

    def subject() -> Subject:
        model = model_reference()
        optimizer = instance_dict(model).get("optimizer")
        return Subject(
            model=model,
            optimizers=[] if optimizer is None else [optimizer],
            callbacks=_alive(siblings),
            data=[(class_name(type(source)), source) for source in _alive(sources)],
        )

    rank, ranks = _ranks()
    group = getattr(model, "steps_per_execution", 1)
    return Fit(
        subject,
        training=not task,
        task=task,
        epochs=params.get("epochs") if not task else None,
        batches_per_hook=1 if group is None or isinstance(group, str) else int(group),
        rank=rank,
        ranks=ranks,
        can_halt=ranks == 1,  # Keras has no way for processes to agree
        has_session=True,
    )


def is_endless(params: Mapping[str, Any]) -> bool:
    """One epoch over data that Keras cannot size, or is told how much to take of."""
    is_open = params.get("steps") is None or variables().get("steps_per_epoch") is not None
    return params.get("epochs") == 1 and is_open


def _weakly(*objects: object) -> list[weakref.ref[object]]:
    references = []
    for obj in objects:
        # Plain arrays cannot grow, and the user's own name for them is the better one.
        if instance_dict(obj) or class_name(type(obj)) == "generator":
            with suppress(TypeError):
                references.append(weakref.ref(obj))
    return references


def _alive(references: list[weakref.ref[object]]) -> list[object]:
    return [obj for reference in references if (obj := reference()) is not None]


def _ranks() -> tuple[int, int]:
    with suppress(ValueError, KeyError, TypeError):
        setup = json.loads(os.environ["TF_CONFIG"])
        chiefs, workers = (len(setup["cluster"].get(job, ())) for job in ("chief", "worker"))
        offset = 0 if setup["task"]["type"] == "chief" else chiefs
        return offset + int(setup["task"]["index"]), max(1, chiefs + workers)
    jax = sys.modules.get("jax")
    if jax is not None and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return torch_ranks()
