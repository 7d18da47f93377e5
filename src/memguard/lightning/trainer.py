"""What memguard reads from a Trainer, and the few things that it does to one."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Mapping
from typing import Any

from memguard.guard.fit import Fit
from memguard.integrations.checkpoints import checkpoint_name
from memguard.measure.walk.roots import Subject

Minimum = tuple[int | None, int | None]  # epochs, steps

_DEFAULT_EPOCHS = 1000  # what Lightning plans when the user plans nothing
_DATA = {
    "fit": ("train_dataloader", "val_dataloaders"),
    "validate": ("val_dataloaders",),
    "test": ("test_dataloaders",),
    "predict": ("predict_dataloaders",),
}


def is_fitting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit")


def is_predicting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "predict")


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
        epochs=trainer.max_epochs if (trainer.max_epochs or -1) > 0 else None,
        steps=_batches_planned(trainer),
        rank=trainer.global_rank,
        ranks=trainer.world_size,
    )


def count_batches(batches: float | list[float]) -> int | None:
    total = sum(batches) if isinstance(batches, list) else batches
    return None if math.isinf(total) else int(total)


def is_endless(trainer: Any) -> bool:
    """Whether the fit ends before any batch of this epoch could come round again."""
    length, planned = count_batches(trainer.num_training_batches), _batches_planned(trainer)
    if trainer.current_epoch > 0:
        return False
    if length is None:
        return trainer.max_epochs in (None, -1, 1, _DEFAULT_EPOCHS)
    return planned is not None and planned <= length


def _batches_planned(trainer: Any) -> int | None:
    if trainer.max_steps < 0:
        return None
    return int(trainer.max_steps - trainer.global_step) * int(trainer.accumulate_grad_batches)


def on_any_rank(trainer: Any, flag: bool) -> bool:
    """A collective: every rank must call it at the same hook."""
    return bool(trainer.strategy.reduce_boolean_decision(flag, all=False))


def save(trainer: Any) -> str:
    """Also a collective. ``trainer.log_dir`` would be another, so it is not used."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    name = checkpoint_name(trainer.current_epoch, trainer.global_step) + ".ckpt"
    path = os.path.join(folder, name)
    trainer.save_checkpoint(path)
    return path


def swap_minimum(trainer: Any, minimum: Minimum) -> Minimum:
    """Set the length below which the Trainer puts a stop off, and return the one it had."""
    before = trainer.min_epochs, trainer.min_steps
    trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = minimum
    return before


def log(trainer: Any, metrics: Mapping[str, float]) -> None:
    # The loggers' own x-axis is private, and differs from global_step with several optimizers.
    step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=max(0, step - 1))
