"""Saving a model when memory runs out, where the framework has no checkpoint of its own."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memguard.guard.monitor import Monitor


def checkpoint_name(epoch: int, step: int) -> str:
    return f"memguard-epoch{epoch}-step{step}"


def checkpoint_stem(monitor: Monitor) -> Path:
    """A path without a suffix: beside the run's log, or in the working directory."""
    folder = monitor.log_folder or Path.cwd()
    folder.mkdir(parents=True, exist_ok=True)
    rank = f"-rank{monitor.fit.rank}" if monitor.fit.ranks > 1 else ""
    return folder / (checkpoint_name(monitor.epoch, monitor.steps) + rank)


def sync_keras_state(model: Any) -> None:
    """On JAX the variables are empty during an epoch until the state is written back."""
    for name in ("state_sync", "jax_state_sync"):
        if hasattr(model, name):
            getattr(model, name)()
            break


def save_keras_model(model: Any, stem: Path) -> Path:
    """Weights and optimizer state; the architecture too, if the model can describe it."""
    sync_keras_state(model)
    whole = stem.with_name(f"{stem.name}.keras")
    try:
        model.save(str(whole))
    except (NotImplementedError, TypeError):
        whole.unlink(missing_ok=True)
        weights = stem.with_name(f"{stem.name}.weights.h5")
        model.save_weights(str(weights))
        return weights
    return whole


def save_loop_state(model: Any, optimizers: Sequence[Any], monitor: Monitor) -> Path | None:
    """None if the model is of a kind that only the user knows how to save."""
    stem = checkpoint_stem(monitor)
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if hasattr(model, "save_weights") and not optimizers:
        return save_keras_model(model, stem)
    if torch is not None and isinstance(model, torch.nn.Module):
        path = stem.with_name(f"{stem.name}.pt")
        states = [optimizer.state_dict() for optimizer in optimizers]
        state = {
            "model": model.state_dict(),
            "optimizer": states[0] if len(states) == 1 else states,
            "epoch": monitor.epoch,
            "step": monitor.steps,
        }
        torch.save(state, path)
        return path
    if tf is not None and hasattr(model, "trainable_variables"):
        tracked = optimizers[0] if len(optimizers) == 1 else list(optimizers)
        return Path(tf.train.Checkpoint(model=model, optimizer=tracked).write(str(stem)))
    return None
