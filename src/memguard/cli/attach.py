"""Makes a framework add the callback by itself. Used only below ``memguard run``."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from memguard.interpreter import signals
from memguard.records.redaction import redact
from memguard.reporting.console import tell

_announced: set[str] = set()


def guard_trainers(package: ModuleType) -> None:
    """Give each Trainer of a Lightning package a callback, unless it has one.

    The private method wrapped here runs after the model's ``configure_callbacks``, the last place
    where a user can add their own, and in the process that trains, also under ``ddp_spawn``.
    """
    connectors = importlib.import_module(
        f"{package.__name__}.trainer.connectors.callback_connector"
    )
    connector = connectors._CallbackConnector
    attach, reorder = connector._attach_model_callbacks, connector._reorder_callbacks

    @functools.wraps(attach)
    def attach_with_guard(self: Any) -> None:
        attach(self)
        with _or_unguarded():
            from memguard.lightning import MemGuard

            if not any(isinstance(callback, MemGuard) for callback in self.trainer.callbacks):
                # A new list: the Trainer's is the very one that the user passed.
                self.trainer.callbacks = reorder([*self.trainer.callbacks, MemGuard()])
            _announce("a Lightning Trainer")

    connector._attach_model_callbacks = attach_with_guard


def guard_fits(keras: ModuleType) -> None:
    """Give each ``fit`` of Keras 3 or tf_keras a new callback, unless it has one."""
    fit = keras.Model.fit
    position = list(inspect.signature(fit).parameters).index("callbacks") - 1

    @functools.wraps(fit)
    def fit_with_guard(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _or_unguarded():
            if len(args) > position:
                callbacks = _with_guard(args[position], self, keras)
                args = (*args[:position], callbacks, *args[position + 1 :])
            else:
                kwargs["callbacks"] = _with_guard(kwargs.get("callbacks"), self, keras)
            _announce("a Keras fit")
        return fit(self, *args, **kwargs)

    keras.Model.fit = fit_with_guard


def guard_transformers(module: ModuleType) -> None:
    """Give each of Hugging Face's Trainers a callback as it trains, unless it has one."""
    train = module.Trainer.train

    @functools.wraps(train)
    def train_with_guard(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = train
        with _or_unguarded():
            from memguard.transformers import MemGuard
            from memguard.transformers.callback import around_train

            if not any(isinstance(each, MemGuard) for each in self.callback_handler.callbacks):
                self.add_callback(MemGuard())
            run = around_train(train)  # if the import was the first, this call began without it
            _announce("a Hugging Face Trainer")
        return run(self, *args, **kwargs)

    module.Trainer.train = train_with_guard


def guard_loops(_torch: ModuleType) -> None:
    """Guard each loop that steps an optimizer, where no callback or ``watch`` does."""
    from memguard.auto.scout import Scout
    from memguard.integrations.torch_hooks import listen_everywhere

    listen_everywhere(Scout(_announce, _complain))


def _announce(what: str) -> None:
    """Once, and where a launcher of ranks has numbered them, only on the first."""
    from memguard.config import resolve_config
    from memguard.reporting.log.folders import launched_ranks

    if launched_ranks()[0] == 0 and what not in _announced:
        _announced.add(what)
        if resolve_config(None, {}).enabled:
            tell(f"guarding {what}")


def _complain(error: Exception) -> None:
    tell(f"this fit runs unguarded: {redact(repr(error))}")


def _with_guard(callbacks: Any, model: Any, keras: ModuleType) -> Any:
    from keras import tree  # Keras 3's, which the callback needs under tf_keras too

    from memguard.keras import MemGuard

    prebuilt = isinstance(callbacks, keras.callbacks.CallbackList)
    present = tree.flatten((callbacks.callbacks if prebuilt else callbacks) or [])
    if any(isinstance(callback, MemGuard) for callback in present):
        return callbacks
    guard = MemGuard()
    if not prebuilt:
        return [guard, *present]  # before any logger, which would miss its metrics
    # fit introduces itself only to the lists that it builds.
    guard.set_model(model)
    guard.set_params(getattr(callbacks, "params", None) or {})
    extended = copy.copy(callbacks)
    extended.callbacks = [guard, *present]
    return extended


@contextmanager
def _or_unguarded() -> Iterator[None]:
    with signals.deferred():
        try:
            yield
        except Exception as error:
            _complain(error)
