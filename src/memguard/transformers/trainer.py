"""What memguard reads from Hugging Face's Trainer, and the few things that it does to one."""

from __future__ import annotations

import math
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.analysis.save_size import Saving
from memguard.durable import drafted
from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.integrations.adapter import Controls
from memguard.integrations.checkpoints import checkpoint_name, largest_unit
from memguard.integrations.ranks import on_any_rank
from memguard.integrations.restart.loaders import Draws
from memguard.interpreter.introspect import class_name
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.roots import Subject
from memguard.records.paths import LOCALS
from memguard.runtimes.base import Edge
from memguard.runtimes.torch_optimizers import inner_optimizer
from memguard.transformers.resume import ResumableTrainer, save_into

_PRINTERS = ("transformers.trainer_callback", "transformers.utils.notebook")  # their modules


def describe(trainer: Any, args: Any, state: Any, model: Any, *, training: bool) -> Fit:
    """``trainer`` is None outside its ``train``, where the hooks give only the model."""
    find_trainer = weakref.ref(trainer) if trainer is not None else lambda: None
    find_model = weakref.ref(model)

    def subject() -> Subject:
        if (trainer := find_trainer()) is None:
            return Subject(find_model(), machinery=_gatherers())
        data = [(name, getattr(trainer, name)) for name in ("train_dataset", "eval_dataset")]
        optimizer = inner_optimizer(trainer.optimizer)
        return Subject(
            model=find_model(),
            optimizers=[] if optimizer is None else [optimizer],
            callbacks=list(trainer.callback_handler.callbacks),
            data=[(name, found) for name, found in data if found is not None],
            machinery=[("trainer", trainer), *_gatherers()],
        )

    return Fit(
        subject,
        training=training,
        task="" if training else "evaluation",
        epochs=math.ceil(args.num_train_epochs) if training and args.max_steps <= 0 else None,
        steps=state.max_steps - state.global_step if training else None,
        rank=args.process_index,
        ranks=args.world_size,
        saving=_saving(trainer, args),
    )


def _gatherers() -> list[Edge]:
    """What a running evaluation keeps for ``compute_metrics``. Only its own frame holds that."""
    return [
        (frame.f_code.co_name + LOCALS + name, value)
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == "evaluation_loop"
        for name, value in read_locals(frame).items()
        if class_name(type(value)) == "EvalLoopContainer"
    ]


def count_steps(loader: Any, batches_per_step: int) -> int | None:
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


def count_evaluation(trainer: Any) -> int | None:
    """The batches of all its evaluation sets, on one rank."""
    if trainer is None:
        return None
    sets = trainer.eval_dataset
    size = trainer.args.eval_batch_size * trainer.args.world_size
    counts = [
        count_steps(each, size) for each in (sets.values() if isinstance(sets, dict) else [sets])
    ]
    return None if None in counts else sum(filter(None, counts))


def _saving(trainer: Any, args: Any) -> Saving:
    """The model goes to the host whole, and the optimizer a tensor at a time."""
    if not getattr(trainer, "is_fsdp_enabled", False):
        return Saving(copies=1)
    shards = args.world_size if args.process_index == 0 else 1
    return Saving(shards, copies=1, pieces=largest_unit(trainer.model_wrapped, args.world_size))


@dataclass
class TrainerControls(Controls):
    """The callback stops a fit itself, on the ``control`` that its hook was given."""

    find_trainer: Callable[[], Any]
    find_model: Callable[[], Any]
    ranks: int
    epoch_start: Draws | None = None

    def on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self.find_model())

    def save(self, monitor: Monitor | None) -> str:
        if not hasattr(trainer := self.find_trainer(), "_save_checkpoint"):
            return "no checkpoint was written: this Trainer does not train through Trainer.train"
        name = checkpoint_name(int(trainer.state.epoch or 0), trainer.state.global_step)
        folder, is_first = Path(trainer.args.output_dir, name), trainer.args.process_index == 0
        with drafted(folder, shared=True, publishes=is_first) as draft:
            path = folder / save_into(trainer, draft).name
            if self.ranks > 1:
                self.on_any_rank(False)  # all have written
        return f"resume with train(resume_from_checkpoint={str(path)!r})"

    def resumable(self, *, between_epochs: bool) -> ResumableTrainer:
        return ResumableTrainer(self.find_trainer(), between_epochs, self.epoch_start)
