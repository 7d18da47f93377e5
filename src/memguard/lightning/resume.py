"""Lightning's side of a restart: its own checkpoint, and what that leaves out.

A new process starts its fit as the first one did, with any tuner, sanity check and ``ckpt_path``.
Only then, just before it would train, is it moved on to the restart point.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from memguard.errors import RestartError
from memguard.integrations.checkpoints import structure_of
from memguard.integrations.restart import marks, workers
from memguard.integrations.restart.inventory import Scope, by_class
from memguard.integrations.restart.loaders import Ahead, Draws, find_place, samplers_of
from memguard.integrations.restart.program import Restoration
from memguard.integrations.restart.restarter import Restarter, Resumable
from memguard.lightning import internals

_CHECKPOINT = "trainer.ckpt"
_SETTINGS = "max_epochs max_steps min_epochs min_steps precision gradient_clip_val".split()  # noqa: SIM905


@dataclass(frozen=True)
class EpochStart:
    """What the order of an epoch's batches follows from."""

    draws: Draws
    set_up: str | None  # for a pass whose iterator the set-up made: what it left ``torch`` to draw

    @classmethod
    def now(cls, trainer: Any, set_up: str | None) -> EpochStart:
        for loader in () if set_up else _loaders(trainer):
            workers.note(loader)
        return cls(Draws.of(_loaders(trainer)), set_up)


def next_draws() -> str:
    return marks.digest(torch.get_rng_state())


@dataclass(frozen=True)
class _Extras:
    between_epochs: bool
    generators: list[torch.Tensor]
    checkpoint_folders: list[str | None]
    epoch_start: EpochStart | None = None


@dataclass(frozen=True)
class ResumableTrainer(Resumable):
    trainer: Any
    between_epochs: bool
    epoch_start: EpochStart | None = None

    @property
    def progress(self) -> tuple[int, int]:
        return int(self.trainer.current_epoch), int(self.trainer.global_step)

    def scope(self) -> Scope:
        trainer, model = self.trainer, self.trainer.lightning_module
        parts = internals.changing_parts(trainer)
        roots = {"model": model, **by_class(trainer.callbacks), "datamodule": trainer.datamodule}
        if not trainer.reload_dataloaders_every_n_epochs:
            roots |= {
                name: getattr(trainer, name) for name in ("train_dataloader", "val_dataloaders")
            }
        roots |= {name: part for name, (part, _) in parts.items()}
        saved = [*model.parameters(), *trainer.optimizers]
        under_way = [] if self.between_epochs else _loaders(trainer)
        return Scope(roots, saved, list(parts.values()), under_way=under_way)

    def settings(self) -> dict[str, object]:
        settings = {name: str(getattr(self.trainer, name)) for name in _SETTINGS}
        if not self.trainer.reload_dataloaders_every_n_epochs:
            settings["number of batches"] = self.trainer.num_training_batches
        return {**structure_of(self.trainer.lightning_module), **settings}

    def obstacle(self) -> str | None:
        is_able = internals.can_restart(self.trainer)
        return None if is_able else "this version of Lightning cannot be made to resume"

    def difference(self) -> str | None:
        every = self.trainer.reload_dataloaders_every_n_epochs
        if every and not (self.between_epochs and self.progress[0] % every == 0):
            return "its loaders were made in training, and would be made anew"
        if not (self.between_epochs or self.epoch_start):
            return "this epoch was itself taken up in the middle, from your checkpoint"
        return None

    def read_ahead(self) -> Ahead | None:
        if self.between_epochs:
            return None
        drawn, rest = internals.batches_to_come(self.trainer)
        return Ahead(drawn, list(islice(rest, 1)))

    def save(self, folder: Path) -> object:
        trainer = self.trainer
        for logger in trainer.loggers:
            logger.save()
        trainer.save_checkpoint(folder / _CHECKPOINT)
        internals.wait_for_the_save(trainer)
        return _Extras(
            self.between_epochs,
            [generator.get_state() for generator in _generators(trainer)],
            [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks],
            None if self.between_epochs else self.epoch_start,
        )


def resume(trainer: Any, restarter: Restarter, restoration: Restoration) -> None:
    """Called as the first epoch would begin, or its first batch if the point is inside one."""
    extras, start = restoration.extras, restoration.extras.epoch_start
    with restarter.refusing():
        if start and start.set_up not in (None, next_draws()) and _has_workers(trainer):
            raise RestartError("the set-up drew other random numbers, which order the first epoch")
        internals.rewind_count_of_batches(trainer)
        restoration.put_back()
        # In another folder they would forget their best checkpoints.
        for each, folder in zip(
            trainer.checkpoint_callbacks, extras.checkpoint_folders, strict=False
        ):
            if folder is not None:
                each.dirpath = folder
        is_exact = extras.between_epochs or start is not None  # 0.2.0 saved inside a batch
        internals.restore(trainer, str(restarter.folder / _CHECKPOINT), as_if_unbroken=is_exact)
        for generator, state in zip(_generators(trainer), extras.generators, strict=False):
            generator.set_state(state)
        if start:
            _find_the_batch(trainer, start, restoration)
    restoration.restore_random_states()


def _find_the_batch(trainer: Any, start: EpochStart, restoration: Restoration) -> None:
    loaders, has_begun = _loaders(trainer), start.set_up is not None
    if all(hasattr(loader, "load_state_dict") for loader in loaders):
        internals.begin_pass(trainer)
        internals.skip_batches_done(trainer, by_reading=False)
        restoration.put_back()
        return

    def read() -> tuple[list[Any], Iterator[Any]]:
        nonlocal has_begun
        if not has_begun:
            if start.set_up and _has_workers(trainer):
                raise RestartError("the first epoch's batches come out otherwise when read again")
            internals.begin_pass(trainer)
            if start.set_up:
                start.draws.restore(loaders)
        has_begun = False
        internals.skip_batches_done(trainer, by_reading=True)
        return internals.batches_to_come(trainer)

    find_place(loaders, start.draws, restoration.ahead, read, restoration.restore_all)
    internals.batches_to_come(trainer)[0][:] = restoration.ahead.drawn


def _loaders(trainer: Any) -> list[Any]:
    return list(_flat(trainer.train_dataloader))


def _has_workers(trainer: Any) -> bool:
    """Such a loader draws its order as its iterator is made, and others at their first batch."""
    return any(getattr(loader, "num_workers", 0) for loader in _loaders(trainer))


def _flat(nest: object) -> Iterator[Any]:
    if isinstance(nest, Mapping | list | tuple):
        for each in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _flat(each) if not torch.is_tensor(each) else ()
    elif nest is not None:
        yield nest


def _generators(trainer: Any) -> list[torch.Generator]:
    owners = (each for loader in _loaders(trainer) for each in (loader, *samplers_of(loader)))
    generators = (getattr(owner, "generator", None) for owner in owners)
    return [each for each in generators if isinstance(each, torch.Generator)]
