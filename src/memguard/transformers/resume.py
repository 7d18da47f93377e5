"""Hugging Face's side of a restart. Its own resume, and what that leaves out."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from memguard.integrations.checkpoints import structure_of
from memguard.integrations.restart import workers
from memguard.integrations.restart.inventory import Scope, by_class
from memguard.integrations.restart.loaders import (
    Ahead,
    Draws,
    draws_random_numbers,
    find_place,
    samplers_of,
)
from memguard.integrations.restart.program import Restoration
from memguard.integrations.restart.restarter import Restarter, Resumable
from memguard.measure.walk.frame_locals import read_locals
from memguard.runtimes.torch_optimizers import inner_optimizer

# What the logged losses are summed in, and what a resume forgets or adds to.
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
_STATE = ("log_history", "best_model_checkpoint")
# The order that these give follows from the epoch's number alone.
_REPEATABLE = re.compile(r"(Seedable\w+|Sequential|Batch|_InfiniteConstant)Sampler(Shard)?")


def save_into(trainer: Any, folder: Path) -> Path:
    """A collective. In a folder of its own, so that it rotates none of the user's away.

    Under any other strategy of saving, the Trainer would take it for its best checkpoint.
    """
    args = trainer.args
    ours = {"output_dir": str(folder), "save_strategy": type(args.save_strategy)("no")}
    ours |= {"save_only_model": False, "push_to_hub": False}
    theirs = {name: getattr(args, name) for name in ours}
    vars(args).update(ours)
    try:
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
    finally:
        vars(args).update(theirs)
    return folder / f"checkpoint-{trainer.state.global_step}"


def later_checkpoint(ours: Path, given: object, output_dir: str) -> str:
    """The restart point's, unless the program has been given one that is further on."""
    saved = next(ours.glob("checkpoint-*"))
    if given is True and os.path.isdir(output_dir):
        given = sys.modules["transformers.trainer_utils"].get_last_checkpoint(output_dir)
    if isinstance(given, str | os.PathLike) and _step_of(Path(given)) > _step_of(saved):
        return os.fspath(given)
    return str(saved)


def _step_of(checkpoint: Path) -> int:
    state = checkpoint / "trainer_state.json"
    return int(json.loads(state.read_bytes())["global_step"]) if state.is_file() else -1


@dataclass(frozen=True)
class _Extras:
    sums: dict[str, float]
    state: dict[str, object]
    epoch_start: Draws | None  # None between epochs
    evaluating: dict[str, list[bytes]]  # the states of persistent workers, by the Trainer's key


@dataclass(frozen=True)
class ResumableTrainer(Resumable):
    trainer: Any
    between_epochs: bool
    epoch_start: Draws | None = None

    @property
    def progress(self) -> tuple[int, int]:
        return int(self.trainer.state.epoch or 0), int(self.trainer.state.global_step)

    def scope(self) -> Scope:
        trainer, optimizer = self.trainer, inner_optimizer(self.trainer.optimizer)
        loader = _loader(trainer)
        data = ("args", "train_dataset", "eval_dataset", "data_collator", "compute_metrics")
        roots = {"model": trainer.model, **by_class(trainer.callback_handler.callbacks)}
        roots |= {name: getattr(trainer, name) for name in data}
        roots |= {"trainer": trainer, "optimizer": optimizer, "the training data": loader}
        saved = [*trainer.model.parameters(), optimizer]
        under_way = [] if self.between_epochs else [loader]
        return Scope(roots, saved, [(loader, ())], under_way=under_way)

    def settings(self) -> dict[str, object]:
        groups = len(self.trainer.optimizer.param_groups)
        steps = {"number of steps": self.trainer.state.max_steps, "number of groups": groups}
        return structure_of(self.trainer.model) | steps

    def obstacle(self) -> str | None:
        if not hasattr(self.trainer, "_save_checkpoint"):
            return "this Trainer does not train through Trainer.train"
        if self.trainer.state.is_hyper_param_search:
            return "running the script again would repeat the search"
        return None

    def difference(self) -> str | None:
        if self.between_epochs:
            return None
        if self.trainer.args.ignore_data_skip:
            return "ignore_data_skip would begin the epoch again"
        if not (self.epoch_start and _batches_to_come()):
            return "this Trainer does not show its place inside an epoch"
        return None

    def save(self, folder: Path) -> object:
        trainer = self.trainer
        save_into(trainer, folder)
        cached = {
            key: _base(each) for key, each in vars(trainer).get("_eval_dataloaders", {}).items()
        }
        return _Extras(
            {name: float(vars(trainer)[name]) for name in _SUMS if name in vars(trainer)},
            {name: getattr(trainer.state, name) for name in _STATE},
            None if self.between_epochs else self.epoch_start,
            {
                key: workers.fetch(each, as_noted=False)
                for key, each in cached.items()
                if workers.are_running(each)
            },
        )

    def read_ahead(self) -> tuple[Ahead, bool] | None:
        """With whether the batches before can be skipped unread."""
        if self.between_epochs or not (to_come := _batches_to_come()):
            return None
        ahead = Ahead(to_come[0], list(islice(to_come[1], 2)))  # Accelerate has made one already
        loader = _loader(self.trainer)
        samplers = (type(each).__name__ for each in samplers_of(loader))
        is_in_workers = loader.num_workers and (
            loader.persistent_workers or draws_random_numbers(loader)
        )
        return ahead, all(map(_REPEATABLE.fullmatch, samplers)) and not is_in_workers


def epoch_start(trainer: Any) -> Draws:
    workers.note(loader := _loader(trainer))
    return Draws.of(loader)


def resume(trainer: Any, restarter: Restarter, restoration: Restoration) -> None:
    """Called from the hook in which the run was saved, once the Trainer has loaded its own."""
    extras = restoration.extras or _Extras({}, {}, None, {})  # 0.2.0 saved none
    with restarter.refusing():
        for key, states in extras.evaluating.items():
            loader = trainer.get_eval_dataloader(None if key == "eval" else key)
            workers.put_back(_base(loader), states)
        restoration.put_back()
    for name, total in extras.sums.items():
        now = getattr(trainer, name)
        setattr(trainer, name, now.fill_(total) if hasattr(now, "fill_") else type(now)(total))
    vars(trainer.state).update(extras.state)
    restoration.restore_random_states()


def resume_the_pass(restarter: Restarter, restoration: Restoration) -> None:
    """Stand in, once, for the Trainer's skip of batches, which draws other random numbers."""
    module: Any = sys.modules["transformers.trainer"]
    skip, (ahead, can_skip) = module.skip_first_batches, restoration.ahead

    def batches(loader: Any, done: int) -> Iterator[Any]:
        rest: Iterator[Any] = iter(())

        def read() -> tuple[list[Any], Iterator[Any]]:
            nonlocal rest
            rest = islice(loader, done, None)
            return list(islice(rest, len(ahead.drawn))), rest

        with restarter.refusing():
            start = restoration.extras.epoch_start
            find_place(_base(loader), start, ahead, read, restoration.restore_all)
        yield from ahead.drawn
        yield from (made for made, _ in zip(ahead.following[:1], rest, strict=False))
        yield from rest

    def stand_in(loader: Any, done: int) -> object:
        module.skip_first_batches = skip
        loader, done = (skip(loader, done), 0) if can_skip else (loader, done)
        return _Resumed(loader, batches(loader, done))

    module.skip_first_batches = stand_in


class _Resumed:
    """A loader with these batches."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches


def _batches_to_come() -> tuple[Any, Any] | None:
    """Those of the step that begins, and the rest, from the frame of the Trainer's loop."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if {"batch_samples", "epoch_iterator"} <= set(frame.f_code.co_varnames):
            variables = read_locals(frame)
            return variables["batch_samples"], variables["epoch_iterator"]
    return None


def _loader(trainer: Any) -> Any:
    return _base(trainer.callback_handler.train_dataloader)


def _base(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)
