"""What memguard reads from Hugging Face's Trainer, and the few things that it does to one."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.integrations.checkpoints import checkpoint_name
from memguard.integrations.ranks import on_any_rank
from memguard.measure.walk.roots import Subject
from memguard.runtimes.torch_optimizers import inner_optimizer

_PRINTERS = ("transformers.trainer_callback", "transformers.utils.notebook")  # their modules


def describe(trainer: Any, args: Any, state: Any, model: Any, *, training: bool) -> Fit:
    """``trainer`` is None outside its ``train``, where the hooks give only the model."""
    find_trainer = weakref.ref(trainer) if trainer is not None else lambda: None
    find_model = weakref.ref(model)

    def subject() -> Subject:
        if (trainer := find_trainer()) is None:
            return Subject(find_model())
        data = [(name, getattr(trainer, name)) for name in ("train_dataset", "eval_dataset")]
        optimizer = inner_optimizer(trainer.optimizer)
        return Subject(
            model=find_model(),
            optimizers=[] if optimizer is None else [optimizer],
            callbacks=list(trainer.callback_handler.callbacks),
            data=[(name, found) for name, found in data if found is not None],
            machinery=[("trainer", trainer)],
        )

    return Fit(
        subject,
        training=training,
        epochs=math.ceil(args.num_train_epochs) if training and args.max_steps <= 0 else None,
        steps=state.max_steps - state.global_step if training else None,
        rank=args.process_index,
        ranks=args.world_size,
    )


def count_steps(loader: Any, batches_per_step: int = 1) -> int | None:
    try:
        return math.ceil(len(loader) / batches_per_step) or None
    except (TypeError, AttributeError):  # a stream
        return None


def log(trainer: Any, metrics: Mapping[str, float], sender: object) -> None:
    """Not through ``trainer.log``, which would print them and store them in each checkpoint."""
    handler = trainer.callback_handler
    names = "model processing_class optimizer lr_scheduler train_dataloader eval_dataloader"
    given = {name: getattr(handler, name, None) for name in names.split()}
    for each in handler.callbacks:
        if each is not sender and type(each).__module__ not in _PRINTERS:
            each.on_log(trainer.args, trainer.state, trainer.control, logs=dict(metrics), **given)


def checkpoint_in(folder: Path) -> str:
    return str(next(folder.glob("checkpoint-*")))


def _save_into(trainer: Any, folder: Path) -> Path:
    """A collective. In a folder of its own, so that it rotates none of the user's away."""
    args = trainer.args
    ours = {"output_dir": str(folder), "save_only_model": False, "push_to_hub": False}
    theirs = {name: getattr(args, name) for name in ours}
    vars(args).update(ours)
    try:
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
    finally:
        vars(args).update(theirs)
    return folder / f"checkpoint-{trainer.state.global_step}"


@dataclass(frozen=True)
class TrainerControls:
    find_trainer: Callable[[], Any]
    find_model: Callable[[], Any]
    ranks: int
    first_step: int

    def on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self.find_model())

    def save(self, monitor: Monitor | None) -> str:
        if not hasattr(trainer := self.find_trainer(), "_save_checkpoint"):
            return "no checkpoint was written: this Trainer does not train through Trainer.train"
        name = checkpoint_name(int(trainer.state.epoch or 0), trainer.state.global_step)
        path = _save_into(trainer, Path(trainer.args.output_dir, name))
        return f"resume with train(resume_from_checkpoint={str(path)!r})"

    def save_may_fail(self) -> bool:
        return self.ranks == 1

    def stop(self, *, at_once: bool) -> None:
        """The callback sets the flag, on the ``control`` that its hook was given."""

    def resumable(self, *, between_epochs: bool) -> ResumableTrainer:
        return ResumableTrainer(self.find_trainer(), self.first_step, between_epochs)


@dataclass(frozen=True)
class ResumableTrainer:
    """The Trainer's own resume finds its place inside an epoch, and its random states."""

    trainer: Any
    first_step: int
    between_epochs: bool

    @property
    def epoch(self) -> int:
        return int(self.trainer.state.epoch or 0)

    def obstacle(self) -> str | None:
        if not hasattr(self.trainer, "_save_checkpoint"):
            return "this Trainer does not train through Trainer.train"
        if self.trainer.state.is_hyper_param_search:
            return "running the script again would repeat the search"
        if self.trainer.state.global_step <= self.first_step:
            return "no step has been taken since the run began or resumed"
        return None

    def doubts(self) -> list[str]:
        args, handler = self.trainer.args, self.trainer.callback_handler
        has_state = any(callable(getattr(each, "state", None)) for each in handler.callbacks)
        doubts = {
            "ignore_data_skip began its epoch again": args.ignore_data_skip
            and not self.between_epochs,
            "it restarted inside an epoch, which matters if loading draws random numbers": (
                not self.between_epochs
            ),
            "persistent workers began afresh": args.dataloader_persistent_workers,
            "callbacks began afresh, without restore_callback_states_from_checkpoint": has_state
            and not args.restore_callback_states_from_checkpoint,
        }
        return [words for words, holds in doubts.items() if holds]

    def save(self, folder: Path) -> None:
        _save_into(self.trainer, folder)
