"""Lightning's hooks, translated into the monitor's events."""

from __future__ import annotations

from typing import Any

from memguard.guard.fit import BATCHES_BETWEEN_AGREEMENTS, Halt
from memguard.integrations.options import Guarded
from memguard.lightning import trainer as trainers
from memguard.lightning.packages import Callback
from memguard.records import Phase


class MemGuard(Guarded, Callback):  # type: ignore[misc]
    """Names memory leaks in a Lightning run and, if asked, fixes them.

    Example::

        guard = MemGuard(fix="safe")
        Trainer(callbacks=[guard]).fit(model, loader)
        print(guard.report)

    An epoch is judged as the next one starts: no earlier hook follows both the module's own
    clean-up and the checkpoint callbacks.
    """

    _in_epoch = _has_trained = _may_halt = _stopped = False
    _minimum: trainers.Minimum | None = None  # the user's, while a stop for memory overrides it
    _evaluated = 0  # batches, counted over all the loaders of one pass

    # The Trainer assigns methods of the model to these, which would keep the model alive.
    log = log_dict = property(lambda self: None, lambda self, method: None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._in_epoch = True
        if self._monitor:
            batches = trainers.count_batches(trainer.num_training_batches)
            endless = trainers.is_endless(trainer)
            self._monitor.begin_epoch(trainer.current_epoch, batches, endless=endless)
        if trainer.world_size == 1:
            self._raise_if_asked(trainer)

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
        # Stopping as an epoch starts would run the epoch-end hooks over no batch at all.
        if self._may_halt and (
            batch_idx % BATCHES_BETWEEN_AGREEMENTS == 0 or trainer.world_size == 1
        ):
            self._obey(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor:
            self._monitor.enter(Phase.EPOCH_END)
            if self.config.metrics:
                with self._session.faults.contain("logging metrics", may_block=True):
                    trainers.log(trainer, self._monitor.history.metrics())

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end(trainer)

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
            if self._may_halt:
                self._stop_if_out_of_room(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor:
            self._monitor.end_validation()
        if not trainers.is_fitting(trainer):
            self._end(trainer)
        elif self._may_halt:
            self._stop_if_out_of_room(trainer)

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
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.fail(exception)

    def _begin(self, trainer: Any) -> None:
        self._in_epoch = self._has_trained = self._stopped = False
        self._may_halt = self._session.may_halt
        self._monitor = self._session.begin(lambda: trainers.describe(trainer))

    def _start_training(self, trainer: Any, pl_module: Any, batch_idx: int) -> None:
        """A resumed fit may start in the middle of an epoch, and skip the hook for its start."""
        self._has_trained = True
        if not self._in_epoch:
            self.on_train_epoch_start(trainer, pl_module)
        if self._monitor:
            self._monitor.resume_at(batch_idx)

    def _begin_evaluation(self, trainer: Any, batches: Any) -> None:
        standalone = not trainers.is_fitting(trainer)
        if standalone:
            self._begin(trainer)
        if self._monitor:  # the sanity check comes before there is one
            self._evaluated, length = 0, trainers.count_batches(batches)
            # Predictions are meant to pile up until the pass ends.
            endless = standalone and length is None and not trainers.is_predicting(trainer)
            self._monitor.begin_validation(length, endless=endless)

    def _end(self, trainer: Any) -> None:
        if self._minimum is not None:
            trainers.swap_minimum(trainer, self._minimum)
            self._minimum = None
        try:
            if self._monitor:
                self._monitor.end_fit(stopped=self._stopped)
            self._raise_if_asked(trainer)
        finally:
            self._monitor = None

    def _agreed_halt(self, trainer: Any) -> Halt | None:
        if trainer.world_size == 1:
            return self._halt
        return self._session.agree(self._halt, lambda flag: trainers.on_any_rank(trainer, flag))

    def _raise_if_asked(self, trainer: Any) -> None:
        if self.config.enabled and self.config.on_leak == "raise":
            halt = self._agreed_halt(trainer)
            if halt:
                halt.raise_if_asked()

    def _stop_if_out_of_room(self, trainer: Any) -> None:
        """In validation, where ranks may differ in their number of batches and so cannot agree."""
        if trainer.world_size == 1 and self._halt and self._halt.save:
            self._obey(trainer)

    def _obey(self, trainer: Any) -> None:
        halt = self._agreed_halt(trainer)
        if halt is None:
            return
        if halt.save:
            self._may_halt = False
            self._save(trainer)
        halt.raise_if_asked()
        self._stopped = trainer.should_stop = True
        if halt.save:
            self._minimum = trainers.swap_minimum(trainer, (0, None))

    def _save(self, trainer: Any) -> None:
        if trainer.world_size > 1:  # a rank that swallowed an error would leave the others waiting
            self._note_checkpoint(trainers.save(trainer))
            return
        with self._session.faults.contain("saving the checkpoint", may_block=True):
            self._note_checkpoint(trainers.save(trainer))

    def _note_checkpoint(self, path: str) -> None:
        if self._monitor:
            self._monitor.history.remark(f"resume with fit(..., ckpt_path={path!r})")
