"""Keras' hooks, translated into the monitor's events."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from memguard.errors import MemGuardError
from memguard.integrations import stand_ins
from memguard.integrations.adapter import Adapter, Controls
from memguard.records import Phase

try:
    from keras.callbacks import Callback
except ImportError as error:
    raise ImportError(
        "memguard.keras needs Keras 3 and a backend for it: pip install keras tensorflow "
        "(or keras with jax or torch, and set KERAS_BACKEND)"
    ) from error

from memguard.keras import call, failures, resume
from memguard.keras.controls import ModelControls

_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")


class MemGuard(Adapter, Callback):  # type: ignore[misc]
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
    _endless = False
    _epoch = _origin = 0
    _batch_metrics: dict[str, float] | None = None  # once this epoch has proved long
    _first_epoch: int | None = None
    _model_reference: weakref.ref[Any] | None = None

    def set_model(self, model: Any) -> None:
        self._model_reference = None if model is None else weakref.ref(model)

    def set_params(self, params: Any) -> None:
        """Each call of Keras starts here, so this is the first news that the last one failed."""
        self.params, self._trains, self._restarter = params, False, None
        self._find_restart()

    @property
    def model(self) -> Any:
        return self._model_reference and self._model_reference()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model_reference": None}

    def on_train_begin(self, logs: Any = None) -> None:
        self._first_epoch = None
        self._find_restart()
        self._begin()
        if self._restarter and self._restarter.point:
            given = call.variables(("fit",)).get("initial_epoch")
            resume.skip_to(self.model, self._restarter.point.epoch, unless=given)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batch_metrics = epoch, None
        if self._first_epoch is None:
            self._first_epoch = epoch
            self._halting(self._begin_or_resume, always=True)
        if self._monitor:
            self._monitor.begin_epoch(epoch, self._batches(), endless=self._endless)
            self._halting(self._raise_if_asked)
        if self._restarter and epoch != self._first_epoch:
            self._halting(self._restart_if_wanted, always=True)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.begin_batch(batch)
            if monitor.halt:
                self._halting(self._obey)  # this batch still runs, so the epoch is never empty

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.end_batch(batch, Phase.TRAIN)
            if self._feed and logs is not None:
                if self._feed.is_due():
                    self._batch_metrics = self._feed.take()
                logs.update(self._batch_metrics or {})  # in each, as loggers pick their own batches

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._monitor:
            self._monitor.enter(Phase.EPOCH_END)
            if self._feed and logs is not None:
                logs.update(self._feed.take())

    def on_train_end(self, logs: Any = None) -> None:
        feed, self._feed = self._feed, None
        self._end()
        if feed and logs is not None:
            logs.update(feed.take())  # the last epoch has only now been judged

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin_evaluation("evaluation")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin_evaluation("prediction")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.begin_batch(batch)
            # Waiting for a training batch would bring another pass after it.
            if self._halting(self._obey_in_validation):
                self.model.stop_evaluating = True

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if monitor := self._monitor:
            monitor.end_batch(batch, Phase.VALIDATION)

    def on_test_end(self, logs: Any = None) -> None:
        if self._monitor:
            self._monitor.end_validation()
            if not (self._restarter or self._has_saved):
                self._halting(self._obey_in_validation)
        if not self._trains:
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

    @property
    def _controls(self) -> ModelControls:
        return ModelControls(self.model, self._epoch, self._first_epoch or 0, self._origin)

    def _find_restart(self) -> None:
        """As early as can be, but ``fit`` gives no parameters to a list that it did not build."""
        if self.config.on_limit == "restart" and self._restarter is None:
            restarter = self._prepare_restart() if call.variables(("fit",)) else None
            if restarter:
                restarter.find_point()

    def _begin_or_resume(self, _controls: Controls) -> None:
        restarter, self._origin = self._restarter, self._epoch
        if restarter is None or not hasattr(self.model, "_initial_epoch"):
            return
        fit = self._controls.resumable(between_epochs=True)
        if restarter.point:
            resume.forget_the_skip(self.model)  # or every later fit would begin there
        if restoration := restarter.begin(fit):
            resume.resume(fit, restarter, restoration)
            self._origin = restoration.extras.origin or 0
        restarter.announce(self._monitor)

    def _begin(self, task: str = "") -> None:
        """With no ``task``, it trains."""
        training = not task
        params = self.params or {}
        self._begin_fit(lambda: call.describe(self.model, params, task=task), training=training)
        if self._monitor is None:
            return
        if self._may_halt and self._monitor.fit.ranks > 1:
            self._monitor.remark("a Keras run with several processes is never stopped, only warned")
        with self._session.faults.contain("watching"):
            self._endless = training and call.is_endless(params)
        self._hear_of_failures()

    def _begin_evaluation(self, task: str) -> None:
        if not self._trains:
            self._begin(task)
        if self._monitor:
            self._monitor.begin_validation(None if self._trains else self._batches())
            self._hear_of_failures()

    def _hear_of_failures(self) -> None:
        with self._session.faults.contain("watching"):
            for name in _STEP_FUNCTIONS:
                failures.report_failures(self.model, name, self._fail)

    def _fail(self, error: BaseException) -> None:
        super()._fail(error)
        self._release()

    def _end(self) -> None:
        try:
            self._end_fit(self._controls)
        finally:
            self._release()

    def _release(self) -> None:
        for name in _STEP_FUNCTIONS:
            stand_ins.withdraw(self.model, name)

    def _halting(self, act: Callable[[Controls], object], *, always: bool = False) -> object:
        """Keras calls no hook after an exception, so one that memguard raises ends the fit here."""
        if always or (self._monitor and self._monitor.halt):
            try:
                return act(self._controls)
            except (MemGuardError, SystemExit) as error:
                self._fail(error)
                raise
        return None
