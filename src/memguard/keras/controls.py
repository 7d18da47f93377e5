"""The few things that memguard does to a Keras fit: save it and stop it."""

from __future__ import annotations

from typing import Any

from memguard.guard.monitor import Monitor
from memguard.integrations.adapter import Controls
from memguard.integrations.checkpoints import checkpoint_stem, save_keras_model
from memguard.keras.call import callbacks_in, variables
from memguard.keras.resume import ResumableModel


class ModelControls(Controls):
    """Always of one rank: with more, nothing asks for a halt."""

    def __init__(self, model: Any, epoch: int, first_epoch: int, origin: int) -> None:
        self._model, self._epoch, self._starts = model, epoch, (first_epoch, origin)

    def save(self, monitor: Monitor | None) -> str:
        assert monitor is not None
        path = save_keras_model(self._model, checkpoint_stem(monitor))
        loader = "load_model" if path.suffix == ".keras" else "load_weights"
        return f"resume with {loader}({str(path)!r}) and fit(..., initial_epoch={self._epoch})"

    def stop(self, *, at_once: bool) -> None:
        self._model.stop_training = True
        for callback in callbacks_in(variables()):
            if getattr(callback, "delete_checkpoint", False):
                _spare_backup(callback)

    def resumable(self, *, between_epochs: bool) -> ResumableModel:
        found = variables(("fit",))
        return ResumableModel(self._model, found, self._epoch, *self._starts, between_epochs)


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
