"""Every use of a Trainer's private parts for stopping and restarting."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from memguard.integrations import stand_ins


def can_restart(trainer: Any) -> bool:
    can_load = hasattr(getattr(trainer, "_checkpoint_connector", None), "restore")
    return can_load and all(hasattr(trainer.fit_loop, n) for n in ("on_advance_start", "advance"))


def before_next_epoch(trainer: Any, act: Callable[[], object]) -> None:
    """Once, if another epoch comes. No hook follows all of one epoch and precedes all the next.

    If ``act`` returns True, the hooks for the start of that epoch are left out.
    """
    _before(trainer.fit_loop, "on_advance_start", act)


def before_next_pass(trainer: Any, act: Callable[[], None]) -> None:
    """Once: after the hooks for the start of an epoch, and before its loaders are iterated."""
    _before(trainer.fit_loop, "advance", act)


def before_next_batch(trainer: Any, act: Callable[[], None]) -> None:
    """Once: after the last batch's validation and logging, and before this one is fetched."""
    _before(trainer.fit_loop.epoch_loop, "advance", act)


def _before(loop: Any, name: str, act: Callable[[], object]) -> None:
    def act_first(*args: Any) -> Any:
        stand_ins.withdraw(loop, name)
        return None if act() else getattr(loop, name)(*args)

    stand_ins.put(loop, name, act_first)


def cancel_waiting(trainer: Any) -> None:
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        for name in ("on_advance_start", "advance"):
            stand_ins.withdraw(loop, name)


def is_inside_an_epoch(trainer: Any) -> bool:
    """As a pass begins: whether Lightning itself has resumed in the middle of it."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return bool(trainer.fit_loop.epoch_loop.restarting and not progress.is_last_batch)


def changing_parts(trainer: Any) -> dict[str, tuple[object, tuple[str, ...]]]:
    """By name, the parts of a Trainer with attributes that no checkpoint holds."""
    metrics = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
    metrics_of_a_pass = (*metrics, "_first_loop_iter", "_current_fx")  # or it resets its means
    parts = {
        "trainer": (trainer, ("accumulate_grad_batches", "should_stop", "_default_root_dir")),
        "trainer.strategy": (trainer.strategy, ("_optimizers", "lr_scheduler_configs")),
        "trainer's metrics": (trainer._logger_connector, metrics_of_a_pass),
        "the epoch's metrics": (trainer.fit_loop.epoch_loop, ("_results",)),
    }
    for number, logger in enumerate(trainer.loggers):
        if hasattr(writer := vars(logger).get("_experiment"), "metrics_keys"):  # a CSVLogger's
            parts[f"logger {number}'s file"] = writer, ("metrics_keys",)
        if writer is not None and hasattr(logger, "_get_next_version"):  # its folder is numbered
            parts[f"logger {number}"] = logger, ("_version", "_root_dir", "_save_dir")
    return parts


def numbered_folders(trainer: Any) -> list[str]:
    """Of loggers that take the next free version. TensorBoard makes its own in native code."""
    loggers = (each for each in trainer.loggers if hasattr(each, "_get_next_version"))
    return [os.path.abspath(each.log_dir) for each in loggers if trainer.is_global_zero]


def restore(trainer: Any, path: str, *, as_if_unbroken: bool) -> None:
    connector, fit_loop = trainer._checkpoint_connector, trainer.fit_loop
    is_choosy = "weights_only" in inspect.signature(connector.restore).parameters
    trainer.strategy.optimizers = trainer.strategy.optimizers  # wraps any that were replaced
    given = connector._ckpt_path
    connector.restore(path, **({"weights_only": False} if is_choosy else {}))
    connector._ckpt_path = given
    if not as_if_unbroken:
        fit_loop.reset()
        return
    # Or the loops would keep the iterator that they have, and correct counts that are right.
    fit_loop.epoch_loop.restarting = False
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        if hasattr(loop, "on_iteration_done"):
            loop.on_iteration_done()
    with suppress(AttributeError):  # Lightning 2.2 has only this flag
        fit_loop._restarting = False


def rewind_count_of_batches(trainer: Any) -> None:
    """After a resume of its own, Lightning counts batches as fetched that it has not fetched."""
    if is_inside_an_epoch(trainer) and trainer.fit_loop._data_fetcher.fetched:
        trainer.fit_loop._data_fetcher.fetched -= _batches_done(trainer)


def begin_pass(trainer: Any) -> None:
    iter(trainer.fit_loop._data_fetcher)


def skip_batches_done(trainer: Any, *, by_reading: bool) -> None:
    fetcher = trainer.fit_loop._data_fetcher
    if by_reading:
        for _ in range(_batches_done(trainer)):
            next(fetcher)
    else:
        fetcher.fetched += _batches_done(trainer)


def batches_to_come(trainer: Any) -> tuple[list[Any], Iterator[Any]]:
    """The very list of those that Lightning has fetched ahead, and the rest."""
    fetcher = trainer.fit_loop._data_fetcher
    # Not the iterator itself, since ``iter`` would send it back to its start.
    return getattr(fetcher, "batches", []), iter(partial(next, fetcher.iterator), None)


def _batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def wait_for_the_save(trainer: Any) -> None:
    """``AsyncCheckpointIO`` writes in the background, and must stay able to."""
    writer = trainer.strategy.checkpoint_io
    if (executor := getattr(writer, "_executor", None)) is not None:
        executor.submit(int).result()  # it has one thread
        if error := getattr(writer, "_error", None):
            raise error


def leave_without_alarm(trainer: Any) -> None:
    """Lightning takes ``SystemExit`` for a crash: it would save again, and mark the logs failed."""
    for logger in trainer.loggers:
        logger.finalize("finished")  # as for a job that Slurm requeues
        logger.finalize = lambda status: None
    for each in (*trainer.callbacks, trainer.datamodule):
        if each is not None:
            each.on_exception = lambda *_: None
    # It kills the first rank, in mid-exit, once another has ended with an error status.
    processes = getattr(trainer.strategy.launcher, "procs", None)
    if isinstance(processes, list):
        processes.clear()


def skip_checkpoints_now(trainer: Any) -> None:
    """So that the score of a part of a validation does not displace the best checkpoint."""
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "_last_global_step_saved"):
            callback._last_global_step_saved = trainer.global_step
