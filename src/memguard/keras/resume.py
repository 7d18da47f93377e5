"""Keras' side of a restart. ``save_weights`` would leave out the seeds of dropout layers."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from memguard.errors import RestartError
from memguard.integrations.checkpoints import sync_keras_state
from memguard.integrations.restart import marks
from memguard.integrations.restart.inventory import Inventory, Scope, by_class
from memguard.integrations.restart.program import Restoration
from memguard.integrations.restart.restarter import Restarter, Resumable
from memguard.keras import streams
from memguard.keras.call import callbacks_in
from memguard.measure import random_streams
from memguard.measure.user_code import is_user_class

_VARIABLES = "variables.pickle"
_DATA = ("x", "y", "sample_weight", "class_weight", "validation_data")
_SETTINGS = ("epochs", "batch_size", "steps_per_epoch", "shuffle", "validation_freq")
_GLOBAL_SEEDS = "global_seed_generator"  # what ``keras.random`` draws from if it is given no seed


@dataclass(frozen=True)
class _Extras:
    build_config: object
    trained: dict[str, list[int]]  # by optimizer: the places of its variables among the model's
    shapes: list[tuple[int, ...]]
    shuffles: int | None
    origin: int | None = None  # the epoch with which the run began
    draws_in_graph: bool = False
    trainable: tuple[bool, ...] = ()  # for each layer
    global_seeds: object = None
    callbacks: tuple[dict[str, object], ...] = ()  # what they remember, as 0.2.0 saved it


@dataclass(frozen=True)
class ResumableModel(Resumable):
    model: Any
    call: Mapping[str, Any]  # the variables of ``fit``
    epoch: int
    first_epoch: int  # of this process
    origin: int
    between_epochs: bool

    @property
    def progress(self) -> tuple[int, int]:
        return self.epoch, 0

    def scope(self) -> Scope:
        own = (layer for layer in _layers(self.model) if is_user_class(type(layer)))
        data = {name: self.call.get(name) for name in _DATA}
        roots = {"model": self.model, **by_class([*callbacks_in(self.call), *own]), **data}
        is_wound = streams.outlasts_an_epoch(self.call) and isinstance(data["x"], Iterator)
        return Scope(roots, [*_variables(self.model), *[data["x"]] * is_wound])

    def settings(self) -> dict[str, object]:
        layers = [
            (type(layer).__name__, [v for k, v in vars(layer).items() if _is_setting(k, v)])
            for layer in (
                *_layers(self.model),
                *keras.tree.flatten(getattr(self.model, "loss", None)),
            )
            if isinstance(layer, keras.Layer | keras.Loss)
        ]
        steps = getattr(self.call.get("epoch_iterator"), "num_batches", None)
        return {"model": layers, "number of batches": steps} | {
            name: self.call.get(name) for name in _SETTINGS
        }

    def obstacle(self) -> str | None:
        if not hasattr(self.model, "_initial_epoch"):
            return "this version of Keras cannot be made to resume"
        if self.epoch <= self.first_epoch:
            return "no epoch has ended since the run began or resumed, and Keras would repeat it"
        return None

    def difference(self) -> str | None:
        if not self.between_epochs:
            return "a Keras fit cannot be taken up inside an epoch"
        if streams.is_seeded() and streams.draws_in_the_step():
            return (
                "its step has a seeded tf.random operator, which would repeat its numbers; "
                "keras.random with a SeedGenerator would not"
            )
        return None

    def doubts(self) -> list[str]:
        """Without a seed there is no one unbroken run, and other numbers are as good."""
        return ["tf.random operators in the step began anew"] * streams.draws_in_the_step()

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
            getattr(streams.adapter_of(self.call), "_epoch", None),  # it seeds the shuffle
            self.origin,
            bool(streams.seeded_random_graphs()),
            tuple(layer.trainable for layer in _layers(self.model)),
            (seeds := _global_state().get_global_attribute(_GLOBAL_SEEDS))
            and keras.ops.convert_to_numpy(seeds.state).tolist(),
        )


def skip_to(model: Any, epoch: int, *, unless: Any) -> None:
    """As BackupAndRestore does, unless it or the script has chosen a later one."""
    model._initial_epoch = max(epoch, model._initial_epoch or unless or 0)


def forget_the_skip(model: Any) -> None:
    model._initial_epoch = None


def resume(fit: ResumableModel, restarter: Restarter, restoration: Restoration) -> None:
    """Called as the first epoch begins, after the other callbacks have reset themselves."""
    extras = restoration.extras
    with restarter.refusing():
        if restarter.point and fit.epoch != restarter.point.epoch:
            raise RestartError(f"another callback has sent the fit to epoch {fit.epoch}")
        moved, drawn = _wind(fit, extras)
        restoration.put_back(lambda target, key: (id(target), key) in moved)
        _load(fit.model, extras, restarter.folder / _VARIABLES)
    for callback, state in zip(_own_callbacks(fit.call), extras.callbacks, strict=False):
        vars(callback).update(state)
    for callback in callbacks_in(fit.call):
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.append_header = False
    if extras.shuffles is not None:
        streams.adapter_of(fit.call)._epoch = extras.shuffles
    if extras.global_seeds is not None:
        seeds = keras.random.SeedGenerator(0)
        seeds.state.assign(keras.ops.convert_to_tensor(extras.global_seeds, seeds.state.dtype))
        _global_state().set_global_attribute(_GLOBAL_SEEDS, seeds)
    if drawn:
        restarter.doubt("a thread that reads the data ahead draws from a global generator")
    random_streams.restore({k: v for k, v in restoration.random_states.items() if k not in drawn})


def _wind(fit: ResumableModel, extras: _Extras) -> tuple[set[object], set[str]]:
    """Returns the places and the random streams that must stay as this leaves them.

    TensorFlow reads a stream ahead in a thread, so what was saved of those is from a later batch.
    """
    epochs = 0 if extras.origin is None else fit.epoch - extras.origin
    if not (keras.backend.backend() == "tensorflow" and streams.outlasts_an_epoch(fit.call)):
        streams.wind(fit.call, epochs, draws_in_graph=extras.draws_in_graph)
        return set(), set()
    before, states = Inventory(scope := fit.scope()), random_streams.capture()
    streams.wind(fit.call, epochs, draws_in_graph=extras.draws_in_graph)
    changed = [each for each in before.compare(scope) if each.is_changed]
    moved = {(id(each.obj), key) for each in changed for key in (None, *each.changed)}
    after = random_streams.capture()
    return set(moved), {k for k in states if marks.digest(states[k]) != marks.digest(after[k])}


def _load(model: Any, extras: _Extras, path: Path) -> None:
    if not model.built and extras.build_config:
        model.build_from_config(extras.build_config)
    if extras.trainable and extras.trainable != tuple(each.trainable for each in _layers(model)):
        raise RestartError("the fit has frozen or thawed layers, which its step may not have seen")
    for name, optimizer in _optimizers(model):
        if name in extras.trained and not optimizer.built:
            variables = dict(enumerate(model.variables))
            optimizer.build([variables[n] for n in extras.trained[name] if n in variables])
    if [tuple(variable.shape) for variable in _variables(model)] != extras.shapes:
        raise RestartError("the model's variables are not the saved ones")
    with path.open("rb") as file:
        for variable in _variables(model):
            variable.assign(pickle.load(file))


def _global_state() -> Any:
    return sys.modules["keras.src.backend.common.global_state"]


def _layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def _is_setting(name: str, value: object) -> bool:
    return type(value) in (int, float) and not name.startswith("_")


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
