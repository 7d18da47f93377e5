"""Keras' side of a restart. ``save_weights`` would leave out the seeds of dropout layers."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from memguard.errors import MemGuardError
from memguard.integrations.checkpoints import sync_keras_state
from memguard.integrations.restart.restarter import Restarter
from memguard.keras.call import callbacks_in

_VARIABLES = "variables.pickle"
# What EarlyStopping, ModelCheckpoint, ReduceLROnPlateau and History remember.
_REMEMBERED = ("best", "best_epoch", "best_weights", "wait", "cooldown_counter", "epoch", "history")


@dataclass(frozen=True)
class _Extras:
    build_config: object
    trained: dict[str, list[int]]  # by optimizer: the places of its variables among the model's
    shapes: list[tuple[int, ...]]
    callbacks: list[dict[str, object]]
    shuffles: int | None


@dataclass(frozen=True)
class ResumableModel:
    model: Any
    call: Mapping[str, Any]  # the variables of ``fit``
    epoch: int
    first_epoch: int
    between_epochs: bool

    def obstacle(self) -> str | None:
        if not hasattr(self.model, "_initial_epoch"):
            return "this version of Keras cannot be made to resume"
        if self.epoch <= self.first_epoch:
            return "no epoch has ended since the run began or resumed, and Keras would repeat it"
        return None

    def doubts(self) -> list[str]:
        arrays = all(hasattr(each, "shape") for each in keras.tree.flatten(self.call.get("x")))
        is_shuffled = self.call.get("shuffle") and _shuffles_done(self.call) is None
        is_hidden = is_shuffled or self.call.get("steps_per_epoch") is not None
        doubts = {
            "it restarted in the middle of an epoch, which was repeated": not self.between_epochs,
            "the order of the data may have a state that cannot be saved": is_hidden or not arrays,
        }
        return [words for words, holds in doubts.items() if holds]

    def save(self, folder: Path) -> object:
        model = self.model
        sync_keras_state(model)
        with (folder / _VARIABLES).open("wb") as file:
            for variable in _variables(model):  # one at a time, since room is short
                pickle.dump(keras.ops.convert_to_numpy(variable), file, pickle.HIGHEST_PROTOCOL)
        places = {id(variable): place for place, variable in enumerate(model.variables)}
        return _Extras(
            model.get_build_config(),
            {
                name: [places[id(variable)] for variable in optimizer._trainable_variables]
                for name, optimizer in _optimizers(model)
                if optimizer.built
            },
            [tuple(variable.shape) for variable in _variables(model)],
            [
                {name: vars(callback)[name] for name in _REMEMBERED if name in vars(callback)}
                for callback in _own_callbacks(self.call)
            ],
            _shuffles_done(self.call),
        )


def keep_csv_logs(callbacks: object) -> None:
    """Called before training begins, when they would empty their files."""
    for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.append = True


def skip_to(model: Any, epoch: int | None) -> None:
    """As BackupAndRestore does. ``fit`` reads it just after ``on_train_begin``."""
    model._initial_epoch = epoch


def resume(model: Any, call: Mapping[str, Any], restarter: Restarter) -> None:
    """Called as the first epoch begins, after the other callbacks have reset themselves."""
    extras, restore_random_states = restarter.load()
    if not model.built and extras.build_config:
        model.build_from_config(extras.build_config)
    for name, optimizer in _optimizers(model):
        if name in extras.trained and not optimizer.built:
            variables = dict(enumerate(model.variables))
            optimizer.build([variables[n] for n in extras.trained[name] if n in variables])
    if [tuple(variable.shape) for variable in _variables(model)] != extras.shapes:
        raise MemGuardError(
            f"cannot resume from {restarter.folder}: the model's variables are not the saved ones"
        )
    with (restarter.folder / _VARIABLES).open("rb") as file:
        for variable in _variables(model):
            variable.assign(pickle.load(file))
    for callback, state in zip(_own_callbacks(call), extras.callbacks, strict=False):
        vars(callback).update(state)
    if extras.shuffles is not None:
        _adapter(call)._epoch = extras.shuffles
    restore_random_states()


def _adapter(call: Mapping[str, Any]) -> Any:
    return getattr(call.get("epoch_iterator"), "data_adapter", None)


def _shuffles_done(call: Mapping[str, Any]) -> int | None:
    """Recent versions seed the shuffle of arrays with this count."""
    return getattr(_adapter(call), "_epoch", None)


def _optimizers(model: Any) -> Iterator[tuple[str, Any]]:
    """A model with a step of its own may have several."""
    for name, value in sorted(vars(model).items()):
        if isinstance(value, keras.optimizers.Optimizer):
            yield name, value


def _variables(model: Any) -> list[Any]:
    built = (optimizer for _, optimizer in _optimizers(model) if optimizer.built)
    return [*model.variables, *(variable for each in built for variable in each.variables)]


def _own_callbacks(call: Mapping[str, Any]) -> list[Any]:
    kinds = keras.callbacks
    known = kinds.EarlyStopping, kinds.ModelCheckpoint, kinds.ReduceLROnPlateau, kinds.History
    return [callback for callback in callbacks_in(call) if isinstance(callback, known)]
