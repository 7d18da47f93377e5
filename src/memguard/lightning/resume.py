"""Lightning's side of a restart: its own checkpoint, and what that leaves out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memguard.integrations.restart.restarter import Restarter
from memguard.lightning import internals

_CHECKPOINT = "trainer.ckpt"
_KNOWN_SAMPLERS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")


@dataclass(frozen=True)
class _Extras:
    between_epochs: bool
    generators: list[torch.Tensor]
    checkpoint_folders: list[str | None]


@dataclass(frozen=True)
class ResumableTrainer:
    trainer: Any
    first_step: int
    first_epoch: int
    between_epochs: bool

    @property
    def epoch(self) -> int:
        return int(self.trainer.current_epoch)

    def obstacle(self) -> str | None:
        if not internals.can_restart(self.trainer):
            return "this version of Lightning cannot be made to resume"
        if self.trainer.global_step <= self.first_step:
            return "the run has taken no step since it began or resumed"
        if not self.between_epochs and self.epoch <= self.first_epoch and self._never_ends():
            return "the epoch's stream does not fit, and would begin again each time"
        return None

    def _never_ends(self) -> bool:
        trainer = self.trainer
        has_position = all(
            hasattr(each, "state_dict") for each in _loaders(trainer.train_dataloader)
        )
        is_counted = trainer.max_steps >= 0 or math.isfinite(trainer.num_training_batches)
        return not (has_position or is_counted)

    def doubts(self) -> list[str]:
        training = list(_loaders(self.trainer.train_dataloader))
        loaders = [*training, *_loaders(self.trainer.val_dataloaders)]
        doubts = {
            "it restarted in the middle of an epoch": not self.between_epochs,
            "the loaders are made anew in training": self.trainer.reload_dataloaders_every_n_epochs,
            "persistent workers have random states of their own": any(
                getattr(loader, "persistent_workers", False) for loader in loaders
            ),
            "the order of the data may have a state that cannot be saved": not all(
                map(_has_a_known_order, training)
            ),
        }
        return [words for words, holds in doubts.items() if holds]

    def save(self, folder: Path) -> object:
        trainer = self.trainer
        trainer.save_checkpoint(folder / _CHECKPOINT)
        trainer.strategy.checkpoint_io.teardown()  # waits for one that writes in the background
        internals.release_local_ranks(trainer)
        return _Extras(
            self.between_epochs,
            [generator.get_state() for generator in _generators(trainer)],
            [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks],
        )


def resume(trainer: Any, restarter: Restarter) -> None:
    """Called as the fit is set up, before the checkpoint callbacks are."""
    extras, restore_random_states = restarter.load()
    internals.load_instead(trainer, str(restarter.folder / _CHECKPOINT))
    # In a logger's new folder they would forget their best checkpoints.
    for callback, folder in zip(
        trainer.checkpoint_callbacks, extras.checkpoint_folders, strict=False
    ):
        if getattr(callback, "dirpath", folder) is None:
            callback.dirpath = folder

    def go_on() -> None:
        if extras.between_epochs:
            internals.forget_the_resume(trainer)
        restore_random_states()
        for generator, state in zip(_generators(trainer), extras.generators, strict=False):
            generator.set_state(state)

    internals.before_next_epoch(trainer, go_on)


def _loaders(nest: object) -> Iterator[Any]:
    if isinstance(nest, Mapping | list | tuple):
        for each in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _loaders(each) if not torch.is_tensor(each) else ()
    elif nest is not None:
        yield nest


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = [getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]
    return [sampler for sampler in found if sampler is not None]


def _generators(trainer: Any) -> Iterator[torch.Generator]:
    for loader in _loaders(trainer.train_dataloader):
        for owner in (loader, *_samplers(loader)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                yield generator


def _has_a_known_order(loader: object) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return all(type(s).__module__.partition(".")[0] in _KNOWN_SAMPLERS for s in _samplers(loader))
