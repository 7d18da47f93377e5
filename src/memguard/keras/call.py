"""The call of ``fit``, ``evaluate`` or ``predict`` that a hook is running inside.

Keras tells a callback neither its siblings nor the data, so both are read from that call's frame.
"""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.integrations.checkpoints import checkpoint_stem, save_keras_model
from memguard.integrations.ranks import torch_ranks
from memguard.introspect import class_name, instance_dict
from memguard.keras.resume import ResumableModel
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.roots import Subject


def variables(entries: tuple[str, ...] = ("fit", "evaluate", "predict")) -> Mapping[str, object]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name in entries and package in ("keras", "tf_keras"):
            return read_locals(frame)
        frame = frame.f_back
    return {}


def describe(model: Any, params: Mapping[str, Any], *, training: bool) -> Fit:
    found = variables()
    model_reference = weakref.ref(model)
    siblings = _weakly(*getattr(found.get("callbacks"), "callbacks", ()))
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
        training=training,
        epochs=params.get("epochs") if training else None,
        batches_per_hook=1 if group is None or isinstance(group, str) else int(group),
        rank=rank,
        ranks=ranks,
        can_halt=ranks == 1,  # Keras has no way for processes to agree
        has_session=True,
    )


class ModelControls:
    ranks = 1  # with more, nothing asks for a halt

    def __init__(self, model: Any, epoch: int = 0, first_epoch: int = 0) -> None:
        self._model, self._epoch, self._first_epoch = model, epoch, first_epoch

    def on_any_rank(self, flag: bool) -> bool:
        return flag

    def save(self, monitor: Monitor | None) -> str:
        assert monitor is not None
        path = save_keras_model(self._model, checkpoint_stem(monitor))
        loader = "load_model" if path.suffix == ".keras" else "load_weights"
        return f"resume with {loader}({str(path)!r}) and fit(..., initial_epoch={monitor.epoch})"

    def save_may_fail(self) -> bool:
        return True

    def stop(self, *, at_once: bool) -> None:
        self._model.stop_training = True
        for callback in getattr(variables().get("callbacks"), "callbacks", ()):
            if getattr(callback, "delete_checkpoint", False):
                _spare_backup(callback)

    def resumable(self, *, between_epochs: bool) -> ResumableModel:
        found = variables(("fit",))
        return ResumableModel(self._model, found, self._epoch, self._first_epoch, between_epochs)


def _spare_backup(callback: Any) -> None:
    """BackupAndRestore takes a stop for the end of training, and would delete its backup."""
    if "on_train_end" in vars(callback):
        return

    def end_and_keep(logs: Any = None) -> None:
        del callback.on_train_end
        callback.delete_checkpoint = False
        try:
            callback.on_train_end(logs)
        finally:
            callback.delete_checkpoint = True

    callback.on_train_end = end_and_keep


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
