"""The hooks of Hugging Face's Trainer, translated into the monitor's events."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from memguard.integrations import stand_ins
from memguard.integrations.adapter import Adapter
from memguard.integrations.ranks import from_first_rank
from memguard.integrations.restart import files
from memguard.records import Phase
from memguard.transformers import resume
from memguard.transformers import trainer as trainers

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "memguard.transformers needs Hugging Face's Trainer: "
        "pip install transformers accelerate torch"
    ) from error

_AFTER_A_STEP = "_maybe_log_save_evaluate"


class _Cut(BaseException):
    """Leaves an evaluation that would not fit."""


class MemGuard(Adapter, TrainerCallback):  # type: ignore[misc]
    """Names memory leaks in a run of Hugging Face's ``Trainer`` and, if asked, fixes them.

    Example::

        guard = MemGuard(fix="safe")
        Trainer(model, arguments, train_dataset=rows, callbacks=[guard]).train()
        print(guard.report)

    No hook comes before an evaluation or a save, so both are read from the Trainer's ``control``.
    """

    _trainer: weakref.ref[Any] | None = None  # while its ``train`` runs
    _controls: Any = None  # those of the fit that is under way
    _length: int | None = None  # of an epoch, in steps
    _epoch = _step = 0  # the next to begin
    _resumes_inside_an_epoch = True
    _has_begun = _can_cut = False
    _pending: Callable[[], None] | None = None  # a resume that waits for the first step
    _evaluated = _sets_left = 0  # of the evaluation that is under way: batches, and datasets

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_trainer", "_controls", "_pending"))

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._begin(args, state, given["model"], training=True)
        with self._session.faults.contain("watching"):
            loader = given.get("train_dataloader")
            self._length = trainers.count_steps(loader, args.gradient_accumulation_steps)
        self._epoch, self._step = divmod(state.global_step, self._length or state.max_steps or 1)
        self._step *= not args.ignore_data_skip

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end_evaluation()
        is_later = self._has_begun
        if self._restarter and not is_later:
            self._begin_or_resume()
        if self._monitor:
            is_only = self._epoch == 0 and state.max_steps <= (self._length or state.max_steps)
            self._monitor.begin_epoch(self._epoch, self._length, endless=is_only)
            self._monitor.resume_at(self._step)
        if is_later:
            self._restart_if_wanted(self._controls)
        if self._restarter and not self._step:
            self._controls.epoch_start = None
            with self._faults.contain("noting how the epoch starts"):
                self._controls.epoch_start = resume.epoch_start(self._find_trainer())

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._sets_left:
            self._end_evaluation()
        if pending := self._pending:
            self._pending = None
            pending()
        if self._monitor:
            self._monitor.begin_batch(self._step)
        if self._restarter and self._step:  # here the last step's evaluation and save are done
            self._obey_if_time(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._monitor:
            self._monitor.end_batch(self._step, Phase.TRAIN)
        self._step += 1
        if self._feed and self._feed.is_due():
            self._log_metrics()
        if self._may_halt and not self._restarter:
            self._obey_if_time(state, control)
        if control.should_evaluate or control.should_save:
            self._enter_what_follows(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end_evaluation()
        self._epoch, self._step = self._epoch + 1, 0
        if self._monitor:
            self._monitor.enter(Phase.EPOCH_END)
        self._log_metrics()
        control.should_evaluate &= not self._has_saved
        self._enter_what_follows(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._controls is None:
            self._begin(args, state, given["model"], training=False)
        if not self._sets_left:  # the program's own call of ``evaluate`` or ``predict``
            self._begin_evaluation(sets=1)
        self._evaluated += 1
        if self._monitor:
            self._monitor.between_batches(self._evaluated, Phase.VALIDATION)
        if self._may_halt and self._trains:
            must_cut = self._obey_in_validation(self._controls)
            control.should_training_stop |= self._has_stopped
            if must_cut and self._can_cut:
                raise _Cut

    def on_evaluate(self, args: Any, state: Any, control: Any, *_: Any, **given: Any) -> None:
        if self._sets_left > 1:
            self._sets_left -= 1
        elif not self._trains:
            self._end_evaluation()
            self._end()
        elif control.should_save:  # or it lasts until the next step, with later callbacks' hooks
            self._end_evaluation()
            self._enter_what_follows(control)

    on_predict = on_evaluate

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end_evaluation()
        if self._monitor:
            self._monitor.enter(Phase.CHECKPOINT)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **given: Any) -> None:
        """The closing log is the last hook before the loggers, which come first, end their runs."""
        if self._trains and "train_runtime" in (logs or ()):
            self._end()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end()

    def _train(self, train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._trainer = weakref.ref(trainer)
        try:
            restarter = self._prepare_restart(trainer.args.process_index, trainer.args.world_size)
            if restarter and restarter.find_point(partial(from_first_rank, model=trainer.model)):
                files.put_back()  # the Trainer forgets a best checkpoint that is not there
                given = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
                path = resume.later_checkpoint(restarter.folder, given, trainer.args.output_dir)
                args = (path, *args[1:])
            if self._session.may_halt and hasattr(trainer, _AFTER_A_STEP):
                cutting = partial(self._cutting, getattr(trainer, _AFTER_A_STEP))
                stand_ins.put(trainer, _AFTER_A_STEP, cutting)
            return train(trainer, *args, **kwargs)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            stand_ins.withdraw(trainer, _AFTER_A_STEP)
            self._trainer = self._controls = self._feed = self._pending = None
            self._has_begun = False

    def _cutting(self, evaluate_and_save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._can_cut = True
        try:
            evaluate_and_save(*args, **kwargs)
        except _Cut:
            control = self._find_trainer().control
            control.should_evaluate = control.should_save = False
            self._end_evaluation()
        finally:
            self._can_cut = False

    def _begin_or_resume(self) -> None:
        restarter, trainer, self._has_begun = self._restarter, self._find_trainer(), True
        assert restarter
        fit = self._controls.resumable(between_epochs=True)
        if restoration := restarter.begin(fit):
            go_on = partial(resume.resume, trainer, restarter, restoration)
            if restoration.ahead:
                resume.resume_the_pass(restarter, restoration)
                self._controls.epoch_start = restoration.extras.epoch_start
            if self._step:
                self._pending = go_on
            else:
                go_on()
        restarter.announce(self._monitor)

    def _find_trainer(self) -> Any:
        return self._trainer and self._trainer()

    def _begin(self, args: Any, state: Any, model: Any, *, training: bool) -> None:
        self._sets_left = 0
        self._controls = trainers.TrainerControls(
            self._trainer or (lambda: None),
            weakref.ref(model),
            args.world_size if training else 1,
        )
        describe = partial(trainers.describe, self._find_trainer(), args, state, model)
        self._begin_fit(partial(describe, training=training), training=training)

    def _end(self) -> None:
        self._end_evaluation()
        controls, self._controls = self._controls, None
        try:
            if controls:
                self._end_fit(controls)
        finally:
            self._log_metrics()
            self._feed = None

    def _enter_what_follows(self, control: Any) -> None:
        if control.should_evaluate:
            sets = getattr(trainer := self._find_trainer(), "eval_dataset", None)
            batches = trainers.count_evaluation(trainer)
            self._begin_evaluation(sets=len(sets) if isinstance(sets, dict) else 1, batches=batches)
        elif control.should_save and self._monitor:
            self._monitor.enter(Phase.CHECKPOINT)

    def _begin_evaluation(self, *, sets: int, batches: int | None = None) -> None:
        self._end_evaluation()
        self._evaluated, self._sets_left = 0, sets
        if self._monitor:
            self._monitor.begin_validation(batches)
            self._monitor.between_batches(0, Phase.VALIDATION)

    def _end_evaluation(self) -> None:
        was_evaluating, self._sets_left = self._sets_left, 0
        if was_evaluating and self._monitor:
            self._monitor.end_validation()

    def _obey_if_time(self, state: Any, control: Any) -> None:
        controls = self._controls
        if (
            controls
            and self._is_time_to_agree(state.global_step, controls)
            and self._obey(controls)
        ):
            control.should_training_stop = True
            control.should_evaluate &= not self._has_saved  # there may be no room for it

    def _log_metrics(self) -> None:
        if self._feed and (trainer := self._find_trainer()):
            with self._session.faults.contain("logging metrics", may_block=True):
                trainers.log(trainer, self._feed.take(), self)


def around_train(train: Callable[..., Any]) -> Callable[..., Any]:
    """No hook hears of an error, gives the Trainer, or comes in time to choose a checkpoint."""

    @wraps(train)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        guards = [each for each in self.callback_handler.callbacks if isinstance(each, MemGuard)]
        if not guards or guards[-1]._trainer is not None:  # of two, the later does the work
            return train(self, *args, **kwargs)
        return guards[-1]._train(train, self, *args, **kwargs)

    return guarded


Trainer.train = around_train(Trainer.train)
