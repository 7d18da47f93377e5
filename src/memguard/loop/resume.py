"""A plain loop's side of a restart: whatever has ``state_dict``, and the user's own ``save``."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from types import GeneratorType
from typing import TYPE_CHECKING, Any, TypeVar

from memguard.integrations.checkpoints import structure_of
from memguard.integrations.ranks import torch_ranks
from memguard.integrations.restart import marks, objects
from memguard.integrations.restart.inventory import Scope
from memguard.integrations.restart.restarter import Restarter, Resumable
from memguard.measure.walk.tracked import instances_of

if TYPE_CHECKING:
    from memguard.loop.controls import LoopControls

_Item = TypeVar("_Item")
_CSV_LOGGERS = ("lightning.fabric.loggers.CSVLogger", "lightning_fabric.loggers.CSVLogger")


@dataclass(frozen=True)
class ResumableLoop(Resumable):
    loop: LoopControls
    model: Any
    optimizers: Sequence[Any]  # None for one that the program has let go of
    between_epochs: bool

    @property
    def progress(self) -> tuple[int, int]:
        return self.loop.epoch, 0

    @property
    def is_torch(self) -> bool:
        return marks.is_of(self.model, "torch.nn", "Module")

    def scope(self) -> Scope:
        if not self.is_torch:
            return Scope({}, [self.loop.epochs])
        optimizers = {f"optimizer {number}": each for number, each in enumerate(self.optimizers)}
        saved = [*self.model.parameters(), *self.optimizers, *self.loop.state, self.loop.epochs]
        tables = _tables()
        rows = [(each, ("metrics", "metrics_keys")) for each in tables.values()]
        return Scope({"model": self.model, **optimizers, **tables}, saved, rows)

    def settings(self) -> dict[str, object]:
        planned = {"number of epochs": self.loop.planned} if self._is_restorable else {}
        return {**planned, **(structure_of(self.model) if self.is_torch else {})}

    def obstacle(self) -> str | None:
        if self.loop.first_epoch is None:
            return "only a loop over guard.epochs(...) can be resumed"
        if not (self._is_restorable or self.loop.own_save):
            return "this kind of model needs save=, and a script that loads it"
        if self.loop.epoch <= self.loop.first_epoch:
            return "no epoch has ended since the run began or resumed, so it would be repeated"
        return None

    def difference(self) -> str | None:
        if not self.between_epochs:
            return "a loop cannot be taken up inside an epoch"
        if _is_counted():
            return "enumerate or zip would begin again; put it inside guard.epochs(...)"
        return None

    def doubts(self) -> list[str]:
        return [] if self._is_restorable else ["your script restores the model"]

    def save(self, folder: Path) -> None:
        if self.is_torch:
            states = [None if each is None else each.state_dict() for each in self._parts]
            sys.modules["torch"].save(states, _file(folder))

    def take_up(self, restarter: Restarter, epochs: Iterable[_Item]) -> Iterator[tuple[int, _Item]]:
        """Put back what was saved, if anything, and return the epochs that are yet to be run."""
        numbered = enumerate(epochs, self.loop.epoch)
        restoration = restarter.begin(self)
        if restoration is None or restarter.point is None:
            return numbered
        first = self.loop.first_epoch = restarter.point.epoch
        left = dropwhile(lambda each: each[0] < first and self._is_restorable, numbered)
        drawn = list(islice(left, 1))  # as it had been when the run was saved
        with restarter.refusing():
            restoration.put_back()
            if self.is_torch:
                self._load(_file(restarter.folder))
        restoration.restore_random_states()
        return chain(drawn, left)

    def _load(self, file: Path) -> None:
        states = sys.modules["torch"].load(file, map_location="cpu", weights_only=False)
        for part, state in zip(self._parts, states, strict=True):
            if state is not None:
                part.load_state_dict(state)

    @property
    def _is_restorable(self) -> bool:
        """A pytree is put back as any other variable is."""
        return self.is_torch or objects.is_container(self.model)

    @property
    def _parts(self) -> list[Any]:
        return [self.model, *self.optimizers, *self.loop.state]


def _tables() -> dict[str, object]:
    """The writers of Fabric's CSV loggers. Each clears its file when made, so is made in time."""
    loggers = sorted(objects.instances_named(*_CSV_LOGGERS), key=lambda each: each.log_dir)
    return {f"logger {number}": each.experiment for number, each in enumerate(loggers)}


def _is_counted() -> bool:
    """Whether the epoch that is being drawn is for ``enumerate``, or ``zip`` with its tuple."""
    held = gc.get_referents(*instances_of(enumerate), *instances_of(zip))
    held += gc.get_referents(*(each for each in held if type(each) is tuple))
    running = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return any(type(each) is GeneratorType and each.gi_frame in running for each in held)


def _file(folder: Path) -> Path:
    return folder / f"rank{torch_ranks()[0]}.pt"
