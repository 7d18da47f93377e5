"""Every use of a Trainer's private parts for stopping and restarting."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def can_restart(trainer: Any) -> bool:
    connector = getattr(trainer, "_checkpoint_connector", None)
    can_load = hasattr(connector, "_restore_modules_and_callbacks")
    return can_load and hasattr(trainer.fit_loop, "on_advance_start")


def before_next_epoch(trainer: Any, act: Callable[[], None]) -> None:
    """Once, if another epoch comes. No hook follows all of one epoch and precedes all the next."""
    loop = trainer.fit_loop
    begin = loop.on_advance_start

    def act_first() -> None:
        cancel_before_next_epoch(trainer)
        act()
        begin()

    loop.on_advance_start = act_first


def cancel_before_next_epoch(trainer: Any) -> None:
    vars(trainer.fit_loop).pop("on_advance_start", None)


def load_instead(trainer: Any, path: str) -> None:
    """Resume the fit that is being set up from this checkpoint, whatever ``ckpt_path`` says."""
    connector = trainer._checkpoint_connector
    restore = connector._restore_modules_and_callbacks
    is_choosy = "weights_only" in inspect.signature(restore).parameters

    def restore_ours(*_: object, **__: object) -> None:
        del connector._restore_modules_and_callbacks
        restore(path, **({"weights_only": False} if is_choosy else {}))

    connector._restore_modules_and_callbacks = restore_ours


def forget_the_resume(trainer: Any) -> None:
    """Make the loops begin this epoch as they would any other, with a new shuffle."""
    fit_loop = trainer.fit_loop
    fit_loop.epoch_loop.restarting = False
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        if hasattr(loop, "on_iteration_done"):
            loop.on_iteration_done()
    with suppress(AttributeError):  # Lightning 2.2 has only this flag
        fit_loop._restarting = False


def skip_checkpoints_now(trainer: Any) -> None:
    """So that the score of a part of a validation does not displace the best checkpoint."""
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "_last_global_step_saved"):
            callback._last_global_step_saved = trainer.global_step


def release_local_ranks(trainer: Any) -> None:
    """Lightning kills the first rank, in mid-exit, once another has ended with an error status."""
    processes = getattr(trainer.strategy.launcher, "procs", None)
    if isinstance(processes, list):
        processes.clear()
