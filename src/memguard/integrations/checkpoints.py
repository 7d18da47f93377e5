"""Saving a model when memory runs out, where the framework has no checkpoint of its own."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from memguard.analysis.save_size import STATE_PER_PARAMETER
from memguard.durable import drafted
from memguard.guard.monitor import Monitor
from memguard.records import HOST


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
    try:
        with drafted(path := stem.with_name(f"{stem.name}.keras")) as draft:
            model.save(str(draft))
    except (NotImplementedError, TypeError):
        with drafted(path := stem.with_name(f"{stem.name}.weights.h5")) as draft:
            model.save_weights(str(draft))
    return path


def save_loop_state(
    model: Any, optimizers: Sequence[Any], monitor: Monitor, listed: Sequence[Any] = ()
) -> Path | None:
    """None if the model is of a kind that only the user knows how to save."""
    stem = checkpoint_stem(monitor)
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if (
        torch is not None
        and isinstance(model, torch.nn.Module)
        and not _is_keras(model, optimizers)
    ):
        states = [optimizer.state_dict() for optimizer in optimizers]
        state = {
            "model": model.state_dict(),
            "optimizer": states[0] if len(states) == 1 else states,
            "state": [each.state_dict() for each in listed],
            "epoch": monitor.epoch,
            "step": monitor.steps,
        }
        with drafted(path := stem.with_name(f"{stem.name}.pt")) as draft:
            torch.save(state, draft)
        return path
    if listed:
        with drafted(stem.with_name(f"{stem.name}.state.pickle")) as draft:
            draft.write_bytes(pickle.dumps([each.state_dict() for each in listed]))
    if _is_keras(model, optimizers):
        return save_keras_model(model, stem)
    if tf is not None and hasattr(model, "trainable_variables"):
        tracked = optimizers[0] if len(optimizers) == 1 else list(optimizers)
        with drafted(stem) as draft:
            tf.train.Checkpoint(model=model, optimizer=tracked).write(str(draft))
        return stem
    return None


def _is_keras(model: Any, optimizers: Sequence[Any]) -> bool:
    return hasattr(model, "save_weights") and not optimizers


def structure_of(model: Any) -> dict[str, object]:
    """Of a torch module, as one of a fit's settings. A lazy parameter has no shape yet."""
    shaped = (each for each in model.named_parameters() if not hasattr(each[1], "materialize"))
    return {"model": [(name, tuple(each.shape), str(each.dtype)) for name, each in shaped]}


def largest_tensor(model: Any) -> dict[str, int]:
    """What ``torch.save`` needs to write a file: it copies one storage to the host at a time."""
    on_devices = [_bytes(each) for each in model.parameters() if each.device.type != HOST]
    return {HOST: max(on_devices, default=0)}


def largest_unit(model: Any, ranks: int) -> dict[str, int]:
    """What a save under FSDP assembles on each device: a unit, with its optimizer state."""
    sizes: dict[str, int] = {}
    for unit in filter(_sharding, model.modules()):
        own = list(_parameters_of_unit(unit))
        # The first FSDP shows a rank its shard, and the second the shape of the whole.
        whole = sum(map(_bytes, own)) * (ranks if _sharding(unit) != "FSDPModule" else 1)
        for device in {str(each.device) for each in own}:
            sizes[device] = max(sizes.get(device, 0), whole * (1 + STATE_PER_PARAMETER))
    return sizes


def _sharding(module: Any) -> str | None:
    names = (cls.__name__ for cls in type(module).__mro__)
    return next(
        (name for name in names if name in ("FSDPModule", "FullyShardedDataParallel")), None
    )


def _parameters_of_unit(module: Any) -> Iterator[Any]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        yield from () if _sharding(child) else _parameters_of_unit(child)


def _bytes(parameter: Any) -> int:
    is_lazy = hasattr(parameter, "materialize")
    return 0 if is_lazy else int(parameter.numel() * parameter.element_size())
