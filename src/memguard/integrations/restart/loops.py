"""A plain loop's side of a restart: whatever has ``state_dict``, and the user's own ``save``."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.integrations.ranks import torch_ranks
from memguard.interpreter.introspect import is_a


@dataclass(frozen=True)
class ResumableLoop:
    model: object
    others: Sequence[Any]  # optimizers, schedulers, scalers
    own_save: Callable[[], object] | None
    epoch: int
    first_epoch: int | None  # None: the loop has no ``epochs``
    between_epochs: bool

    @property
    def is_restorable(self) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and is_a(self.model, torch.nn.Module)

    def obstacle(self) -> str | None:
        if self.first_epoch is None:
            return "only a loop over guard.epochs(...) can be resumed"
        if not (self.is_restorable or self.own_save):
            return "a model that is no torch module needs save=, and a script that loads it"
        if not (self.others or self.own_save):
            return "the optimizer was not given to memguard.watch, so its state would be lost"
        if self.epoch <= self.first_epoch:
            return "no epoch has ended since the run began or resumed, so it would be repeated"
        return None

    def doubts(self) -> list[str]:
        groups = [group for each in self.others for group in getattr(each, "param_groups", ())]
        is_scheduled = any("initial_lr" in group for group in groups)
        has_scheduler = any(hasattr(each, "last_epoch") for each in self.others)
        doubts = {
            "it restarted in the middle of an epoch, which was repeated": not self.between_epochs,
            "the learning-rate scheduler was not given in state=": is_scheduled
            and not has_scheduler,
            "your script restores the model or the optimizer": not (
                self.is_restorable and self.others
            ),
            "persistent workers have random states of their own": multiprocessing.active_children(),
        }
        return [words for words, holds in doubts.items() if holds]

    def save(self, folder: Path) -> None:
        if self.own_save:
            self.own_save()
        if self.is_restorable:
            sys.modules["torch"].save([each.state_dict() for each in self._parts], _file(folder))

    def load(self, folder: Path) -> None:
        states = sys.modules["torch"].load(_file(folder), map_location="cpu", weights_only=False)
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)

    @property
    def _parts(self) -> list[Any]:
        return [self.model, *self.others]


def _file(folder: Path) -> Path:
    return folder / f"rank{torch_ranks()[0]}.pt"
