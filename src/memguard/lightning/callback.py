"""Lightning's hooks, translated into the monitor's events."""

from __future__ import annotations

from functools import partial
from typing import Any

from memguard.integrations.adapter import Adapter
from memguard.integrations.restart import files
from memguard.lightning import internals
from memguard.lightning import trainer as trainers
from memguard.lightning.packages import Callback
from memguard.lightning.resume import EpochStart, ResumableTrainer, next_draws, resume
from memguard.records import Phase


class MemGuard(Adapter, Callback):  # type: ignore[misc]
    """Names memory leaks in a Lightning run and, if asked, fixes them.

    Example::

        guard = MemGuard(fix="safe")
        Trainer(callbacks=[guard]).fit(model, loader)
        print(guard.report)

    An epoch is judged as the next one starts: no earlier hook follows both the module's own
    clean-up and the checkpoint callbacks.
    """

    _resumes_inside_an_epoch = True
    _in_epoch = _has_trained = False
    _set_up: str | None = None  # until the first pass begins; see ``EpochStart``
    _controls: Any = None  # those of the fit that is under way
    _evaluated = 0  # batches, counted over all the loaders of one pass

    # The Trainer assigns methods of the model to these, which would keep the model alive.
    log = log_dict = property(lambda self: None, lambda self, method: None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainers.is_fitting(trainer) and self is _last_guard(trainer):
            restarter = self._prepare_restart(trainer.global_rank, trainer.world_size)
            if restarter:
                restarter.find_point(trainer.strategy.broadcast)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._restarter and internals.can_restart(trainer):
            internals.before_next_epoch(trainer, partial(self._begin_or_resume, trainer))
        else:
            self._begin(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._in_epoch = True
        if self._monitor:
            batches = trainers.count_batches(trainer.num_training_batches)
            endless = trainers.is_endless(trainer)
            self._monitor.begin_epoch(trainer.current_epoch, batches, endless=endless)
        if self._restarter:
            internals.before_next_pass(trainer, partial(self._note_epoch_start, trainer))
        if trainer.world_size == 1:
            self._raise_if_asked(self._controls)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._has_trained:
            self._start_training(trainer, pl_module, batch_idx)
        if self._monitor:
            self._monitor.begin_batch(batch_idx, batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._monitor:
            self._monitor.end_batch(batch_idx, Phase.TRAIN)
        if self._feed and self._feed.is_due() and not trainer.is_last_batch:
            self._log_metrics(trainer)
        # Stopping as an epoch starts would run the epoch-end hooks over no batch at all.
        if self._may_halt and self._is_time_to_agree(batch_idx, self._controls):
            can_wait = self._restarter and (trainer.is_last_batch or self._plans_restart(trainer))
            if not can_wait:
                self._obey(self._controls)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor:
            self._monitor.enter(Phase.EPOCH_END)
            self._log_metrics(trainer)
        if self._wants_restart(self._controls, between_epochs=True):
            restart = partial(self._restart, self._controls, between_epochs=True)
            internals.before_next_epoch(trainer, restart)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        internals.cancel_waiting(trainer)
        try:
            self._end()
        finally:
            self._log_metrics(trainer)  # the last epoch has only now been judged
            self._feed = None

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, trainer.num_val_batches)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, trainer.num_test_batches)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, trainer.num_predict_batches)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._monitor:
            self._monitor.begin_batch(self._evaluated, batch)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._monitor:
            self._monitor.end_batch(self._evaluated, Phase.VALIDATION)
            self._evaluated += 1
            if self._may_halt and self._obey_in_validation(self._controls):
                internals.skip_checkpoints_now(trainer)
                raise StopIteration  # the one way to end the pass, which ignores ``should_stop``

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor:
            self._monitor.end_validation()
        if not trainers.is_fitting(trainer):
            self._end()
        elif self._may_halt and not (self._restarter or self._has_saved):
            self._obey_in_validation(self._controls)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    @property
    def state_key(self) -> str:
        """Lightning refuses two callbacks that have ``state_dict`` and the same key."""
        return f"MemGuard-{id(self)}"

    def state_dict(self) -> dict[str, Any]:
        """Stores nothing. It is the one hook that comes before every ``on_save_checkpoint``."""
        if self._monitor and self._in_epoch:
            self._monitor.enter(Phase.CHECKPOINT)
        return {}

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        internals.cancel_waiting(trainer)
        self._fail(exception)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_controls": None, "_may_halt": False}

    def _begin(self, trainer: Any) -> None:
        self._in_epoch = self._has_trained = False
        self._controls = trainers.TrainerControls(trainer)
        self._begin_fit(lambda: trainers.describe(trainer), training=trainers.is_fitting(trainer))

    def _begin_or_resume(self, trainer: Any) -> bool:
        """Returns whether the fit is to go on inside an epoch, whose start is not repeated."""
        restarter, resumable = self._restarter, ResumableTrainer(trainer, between_epochs=True)
        assert restarter
        files.journal.made += internals.numbered_folders(trainer)
        restoration = restarter.begin(resumable)
        epoch_start = restoration and restoration.extras.epoch_start

        def go_on() -> None:
            if restoration:
                resume(trainer, restarter, restoration)
            self._begin(trainer)
            self._controls.epoch_start = epoch_start
            self._set_up = None if restoration else next_draws()
            restarter.announce(self._monitor)

        if epoch_start:
            internals.before_next_batch(trainer, go_on)
        else:
            go_on()
        return bool(restoration and not restoration.extras.between_epochs)

    def _note_epoch_start(self, trainer: Any) -> None:
        set_up, self._set_up, self._controls.epoch_start = self._set_up, None, None
        if not internals.is_inside_an_epoch(trainer):
            with self._faults.contain("noting how the epoch starts"):
                self._controls.epoch_start = EpochStart.now(trainer, set_up)

    def _plans_restart(self, trainer: Any) -> bool:
        """It comes before the next batch, when this one's validation and logging are done."""
        controls = self._controls
        if not self._wants_restart(controls, between_epochs=False):
            return False
        if not self._may_restart(controls, between_epochs=False):
            return False
        internals.before_next_batch(trainer, partial(self._restart, controls, between_epochs=False))
        return True

    def _before_exit(self) -> None:
        self._controls.leave_without_alarm()

    def _log_metrics(self, trainer: Any) -> None:
        if self._feed:
            with self._session.faults.contain("logging metrics", may_block=True):
                trainers.log(trainer, self._feed.take())

    def _start_training(self, trainer: Any, pl_module: Any, batch_idx: int) -> None:
        """A resumed fit may start in the middle of an epoch, and skip the hook for its start."""
        self._has_trained = True
        if not self._in_epoch:
            self.on_train_epoch_start(trainer, pl_module)
        if self._monitor:
            self._monitor.resume_at(batch_idx)

    def _begin_evaluation(self, trainer: Any, batches: Any) -> None:
        if not trainers.is_fitting(trainer):
            self._begin(trainer)
        if self._monitor:  # the sanity check comes before there is one
            self._evaluated = 0
            self._monitor.begin_validation(trainers.count_batches(batches))

    def _end(self) -> None:
        if self._controls:  # Lightning may end a fit that it never started
            self._controls.restore()
            self._end_fit(self._controls)


def _last_guard(trainer: Any) -> object:
    """Of two guards in one fit, the later does the work."""
    return [callback for callback in trainer.callbacks if isinstance(callback, MemGuard)][-1]
