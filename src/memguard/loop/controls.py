"""What memguard has of a plain loop: its model and optimizers, and the ways to save them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from memguard.analysis.save_size import Saving
from memguard.guard.monitor import Monitor
from memguard.integrations.adapter import Controls
from memguard.integrations.checkpoints import largest_tensor, save_loop_state
from memguard.integrations.ranks import on_any_rank
from memguard.interpreter.introspect import instance_dict, is_a
from memguard.loop.resume import ResumableLoop
from memguard.measure.walk.roots import Subject, find_variable, variable_of
from memguard.runtimes.torch_optimizers import inner_optimizer


class LoopControls(Controls):
    def __init__(
        self,
        model: object,
        optimizer: object,
        save: Callable[[], object] | None,
        state: Iterable[object],
    ) -> None:
        self.own_save, self.state = save, list(state)
        for each in self.state:
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                kind = type(each).__name__
                raise TypeError(
                    f"state cannot hold a {kind}: it needs state_dict and load_state_dict"
                )
        self.epoch = 0
        self.first_epoch: int | None = None  # None: the loop has no ``epochs``
        self.planned: int | None = None  # the epoch before which the loop ends
        self.epochs: object = None  # what it runs over
        self._model = _reference(model)
        self._optimizers = [_reference(each) for each in _listed(optimizer)]

    def model(self) -> object:
        return self._model()

    def subject(self) -> Subject:
        alive = [found for each in self._optimizers if (found := each()) is not None]
        return Subject(self._model(), list(map(inner_optimizer, alive)))

    def on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self._model())

    def save(self, monitor: Monitor | None) -> str | None:
        if self.own_save is not None:
            self.own_save()
        if self.own_save is not None or monitor is None:
            return None
        subject = self.subject()
        if path := save_loop_state(subject.model, subject.optimizers, monitor, self.state):
            return f"saved a checkpoint to {path}"
        return "no checkpoint was written: pass save= to memguard.watch for this model"

    def save_may_fail(self) -> bool:
        return self.own_save is None

    def saving(self) -> Saving:
        if not self.resumable(between_epochs=True).is_torch:
            return Saving()
        # The program's own save may first copy all of it to the host.
        return Saving(copies=int(self.own_save is not None), pieces=largest_tensor(self.model()))

    def resumable(self, *, between_epochs: bool) -> ResumableLoop:
        optimizers = [inner_optimizer(each()) for each in self._optimizers]
        return ResumableLoop(self, self.model(), optimizers, between_epochs)


def _listed(optimizer: Any) -> list[object]:
    """A tuple of optimizers is several; a tuple of arrays or named tuples is one JAX state."""
    if (is_a(optimizer, list) or is_a(optimizer, tuple)) and all(map(instance_dict, optimizer)):
        return list(optimizer)
    return [] if optimizer is None else [optimizer]


def _reference(obj: object) -> Callable[[], object]:
    """A way to get at the object later that does not keep it alive.

    A JAX loop replaces its pytrees at every step, so those are followed by their variable's name.
    """
    thread = threading.get_ident()
    if any(is_a(obj, plain) for plain in (dict, list, tuple)):
        name = variable_of(obj, thread)
        return lambda: name and find_variable(name, thread)
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: None
