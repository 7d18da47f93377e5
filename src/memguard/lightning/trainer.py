"""What memguard reads from a Trainer, and the few things that it does to one."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memguard.analysis.save_size import Saving
from memguard.durable import drafted
from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.integrations.adapter import Controls
from memguard.integrations.checkpoints import checkpoint_name, largest_unit
from memguard.lightning import internals
from memguard.lightning.resume import EpochStart, ResumableTrainer
from memguard.measure.walk.roots import Subject

_DEFAULT_EPOCHS = 1000  # what Lightning plans when the user plans nothing
_TASKS = {"test": "testing", "predict": "prediction"}
_DATA = {
    "fit": ("train_dataloader", "val_dataloaders"),
    "validate": ("val_dataloaders",),
    "test": ("test_dataloaders",),
    "predict": ("predict_dataloaders",),
}


def is_fitting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit")


def describe(trainer: Any) -> Fit:
    reference, data = weakref.ref(trainer), ("datamodule", *_DATA[trainer.state.fn.value])

    def subject() -> Subject:
        trainer: Any = reference()
        return Subject(
            model=trainer.lightning_module,
            optimizers=list(trainer.optimizers),
            callbacks=list(trainer.callbacks),
            data=[(name, found) for name in data if (found := getattr(trainer, name)) is not None],
            machinery=[("trainer", trainer)],
        )

    return Fit(
        subject,
        training=is_fitting(trainer),
        task=_TASKS.get(trainer.state.fn.value, ""),
        epochs=trainer.max_epochs if (trainer.max_epochs or -1) > 0 else None,
        steps=_batches_planned(trainer),
        rank=trainer.global_rank,
        ranks=trainer.world_size,
        saving=_saving(trainer),
    )


def _saving(trainer: Any) -> Saving:
    strategy = trainer.strategy
    is_gathered = (
        getattr(strategy, "_state_dict_type", None) == "full"  # FSDPStrategy
        or getattr(strategy, "_save_distributed_checkpoint", None) is False  # ModelParallelStrategy
    )
    clones = any(cls.__name__ == "AsyncCheckpointIO" for cls in type(strategy.checkpoint_io).mro())
    shards = trainer.world_size if is_gathered and trainer.is_global_zero else 1
    pieces = largest_unit(strategy.model, trainer.world_size) if is_gathered else {}
    return Saving(shards, clones, pieces=pieces)


def count_batches(batches: float | list[float]) -> int | None:
    total = sum(batches) if isinstance(batches, list) else batches
    return None if math.isinf(total) else int(total)


def is_endless(trainer: Any) -> bool:
    """Whether this is a stream that no batch of will come round again."""
    is_stream = count_batches(trainer.num_training_batches) is None
    is_only = trainer.current_epoch == 0 and trainer.max_epochs in (None, -1, 1, _DEFAULT_EPOCHS)
    return is_stream and is_only


def _batches_planned(trainer: Any) -> int | None:
    if trainer.max_steps < 0:
        return None
    return int(trainer.max_steps - trainer.global_step) * int(trainer.accumulate_grad_batches)


class TrainerControls(Controls):
    def __init__(self, trainer: Any) -> None:
        self._trainer: Any = weakref.proxy(trainer)
        self._reference = weakref.ref(trainer)
        self._minimum: tuple[int | None, int | None] | None = None  # the user's epochs and steps
        self.epoch_start: EpochStart | None = None
        self.ranks = trainer.world_size

    def on_any_rank(self, flag: bool) -> bool:
        return bool(self._trainer.strategy.reduce_boolean_decision(flag, all=False))

    def save(self, monitor: Monitor | None) -> str:
        """Also a collective. ``trainer.log_dir`` would be another, so it is not used."""
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        name = checkpoint_name(trainer.current_epoch, trainer.global_step) + ".ckpt"
        if "://" in (path := os.path.join(folder, name)):  # an upload appears whole or not at all
            trainer.save_checkpoint(path)
        else:
            with drafted(Path(path), shared=True, publishes=trainer.is_global_zero) as draft:
                trainer.save_checkpoint(draft)
                internals.wait_for_the_save(trainer)
        return f"resume with fit(..., ckpt_path={path!r})"

    def stop(self, *, at_once: bool) -> None:
        """The Trainer puts a stop off until its minimum length."""
        self._trainer.should_stop = True
        if at_once and self._minimum is None:
            self._minimum = self._trainer.min_epochs, self._trainer.min_steps
            self._set_minimum(0, None)

    def resumable(self, *, between_epochs: bool) -> ResumableTrainer:
        return ResumableTrainer(self._reference(), between_epochs, self.epoch_start)

    def leave_without_alarm(self) -> None:
        internals.leave_without_alarm(self._trainer)

    def restore(self) -> None:
        if self._minimum is not None:
            self._set_minimum(*self._minimum)

    def _set_minimum(self, epochs: int | None, steps: int | None) -> None:
        loop = self._trainer.fit_loop
        loop.min_epochs, loop.epoch_loop.min_steps = epochs, steps


def log(trainer: Any, metrics: Mapping[str, float]) -> None:
    # The loggers' own x-axis is private, and differs from global_step with several optimizers.
    step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=max(0, step - 1))
