"""Keras' hooks, translated into the monitor's events."""

from __future__ import annotations

import weakref
from typing import Any

from memguard.guard.fit import Halt
from memguard.guard.monitor import Monitor
from memguard.integrations.checkpoints import checkpoint_stem, save_keras_model
from memguard.integrations.options import Guarded
from memguard.keras import call, failures
from memguard.records import Phase

try:
    from keras.callbacks import Callback
except ImportError as error:
    raise ImportError(
        "memguard.keras needs Keras 3 and a backend for it: pip install keras tensorflow "
        "(or keras with jax or torch, and set KERAS_BACKEND)"
    ) from error

_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")


class MemGuard(Guarded, Callback):  # type: ignore[misc]
    """Names memory leaks in a Keras run and, if asked, fixes them.

    Example::

        guard = MemGuard(fix="safe")
        model.fit(x, y, epochs=20, callbacks=[guard])
        print(guard.report)

    An epoch is judged as the next one starts, which follows every other callback's clean-up and
    save wherever this one stands in the list.
    """

    async_safe = True  # or Keras would wait for each step's logs, for every callback
    _supports_tf_logs = True  # the same, in tf_keras
    _training = _stopped = _endless = False
    _model_reference: weakref.ref[Any] | None = None

    def set_model(self, model: Any) -> None:
        self._model_reference = None if model is None else weakref.ref(model)

    def set_params(self, params: Any) -> None:
        """Each call of Keras starts here, so this is the first news that the last one failed."""
        self.params = params
        self._training = False

    @property
    def model(self) -> Any:
        return self._model_reference and self._model_reference()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model_reference": None}

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin(training=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._monitor:
            self._monitor.begin_epoch(epoch, self._batches(), endless=self._endless)
            self._raise_if_asked()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.begin_batch(batch)
            if monitor.halt:
                self._obey(monitor, monitor.halt)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.end_batch(batch, Phase.TRAIN)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._monitor:
            self._monitor.enter(Phase.EPOCH_END)
            if self.config.metrics and logs is not None:
                logs.update(self._monitor.history.metrics())

    def on_train_end(self, logs: Any = None) -> None:
        self._end()

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin_evaluation(may_be_endless=not self._training)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin_evaluation(may_be_endless=False)  # its outputs are meant to pile up

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.begin_batch(batch)
            self._stop_if_out_of_room(monitor)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.end_batch(batch, Phase.VALIDATION)

    def on_test_end(self, logs: Any = None) -> None:
        if self._monitor:
            self._monitor.end_validation()
            self._stop_if_out_of_room(self._monitor)
        if not self._training:
            self._end()

    on_predict_batch_begin = on_test_batch_begin
    on_predict_batch_end = on_test_batch_end
    on_predict_end = on_test_end

    def _implements_train_batch_hooks(self) -> bool:
        """tf_keras asks these three."""
        return self.config.enabled

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def _batches(self) -> int | None:
        steps = (self.params or {}).get("steps")
        return int(steps) if steps is not None and steps > 0 else None

    def _begin(self, *, training: bool) -> None:
        self._training, self._stopped, params = training, False, self.params or {}
        self._monitor = self._session.begin(
            lambda: call.describe(self.model, params, training=training)
        )
        if self._monitor is None:
            return
        history = self._monitor.history
        if self._session.may_halt and history.ranks > 1:
            history.remark("a Keras run with several processes is never stopped, only warned")
        with self._session.faults.contain("watching"):
            self._endless = training and call.is_endless(params)
        self._hear_of_failures()

    def _begin_evaluation(self, *, may_be_endless: bool) -> None:
        if not self._training:
            self._begin(training=False)
        if self._monitor:
            batches = None if self._training else self._batches()
            self._monitor.begin_validation(batches, endless=may_be_endless and not batches)
            self._hear_of_failures()

    def _hear_of_failures(self) -> None:
        with self._session.faults.contain("watching"):
            for name in _STEP_FUNCTIONS:
                failures.report_failures(self.model, name, self._fail)

    def _fail(self, error: BaseException) -> None:
        if self._monitor:
            self._monitor.fail(error)
        self._release()

    def _end(self) -> None:
        try:
            if self._monitor:
                self._monitor.end_fit(stopped=self._stopped)
                self._raise_if_asked()
        finally:
            self._release()

    def _release(self) -> None:
        self._monitor, self._training = None, False
        for name in _STEP_FUNCTIONS:
            failures.restore(self.model, name)

    def _raise_if_asked(self) -> None:
        if halt := self._halt:
            try:
                halt.raise_if_asked()
            except Exception as error:
                self._fail(error)
                raise

    def _stop_if_out_of_room(self, monitor: Monitor) -> None:
        """In validation: waiting for a training batch would bring another pass after it."""
        if monitor.halt and monitor.halt.save:
            self._obey(monitor, monitor.halt)

    def _obey(self, monitor: Monitor, halt: Halt) -> None:
        """The batch that is about to start still runs, so the epoch is never empty."""
        model = self.model
        if halt.save and not self._stopped:
            with self._session.faults.contain("saving the checkpoint", may_block=True):
                path = save_keras_model(model, checkpoint_stem(monitor))
                loader = "load_model" if path.suffix == ".keras" else "load_weights"
                monitor.history.remark(
                    f"resume with {loader}({str(path)!r}) "
                    f"and fit(..., initial_epoch={monitor.epoch})"
                )
        self._raise_if_asked()
        self._stopped = model.stop_training = True
