"""Watching a plain training loop: PyTorch, Fabric, TensorFlow or JAX."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import length_hint
from types import TracebackType
from typing import Any, NoReturn, TypeVar

from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.integrations import torch_hooks
from memguard.integrations.adapter import Adapter
from memguard.integrations.checkpoints import save_loop_state
from memguard.integrations.follower import Follower
from memguard.integrations.ranks import from_first_rank, on_any_rank, torch_ranks
from memguard.integrations.restart.loops import ResumableLoop
from memguard.introspect import instance_dict, is_a
from memguard.measure.walk.roots import Subject, find_variable, variable_of
from memguard.records import Phase

_Item = TypeVar("_Item")
_PHASES = (Phase.TRAIN, Phase.VALIDATION, Phase.CHECKPOINT, Phase.EPOCH_END)


def watch(
    model: object,
    optimizer: object = None,
    *,
    save: Callable[[], object] | None = None,
    state: Iterable[object] = (),
    **options: Any,
) -> Watch:
    """Watch the loop inside a ``with`` block.

    Example::

        with memguard.watch(model, optimizer) as guard:
            for epoch in guard.epochs(range(100)):
                for batch in loader:
                    ...
                    guard.step()
                with guard.phase("validation"):
                    ...

    A PyTorch loop may also mark nothing, and is then followed by its optimizer and its loaders.

    Args:
        model: A torch module, a Keras or TensorFlow model, or a pytree of JAX arrays.
        optimizer: An optimizer, a list of them, or a pytree of optimizer state.
        save: Writes your own checkpoint when ``on_limit="stop"`` ends the loop.
        state: What else ``on_limit="restart"`` must put back, such as a scheduler or a scaler:
            objects with ``state_dict`` and ``load_state_dict``.
        **options: ``config`` and the options, as for the callbacks.
    """
    guard = Watch(**options)
    guard._follow(LoopControls(model, optimizer, save, state))
    return guard


class _Stop(BaseException):
    """Leaves the ``with`` block from inside a loop that has no ``epochs`` to end."""


class LoopControls:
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
        self.ranks, self.epoch = 1, 0
        self.first_epoch: int | None = None
        self._model = _reference(model)
        self._optimizers = [_reference(each) for each in _listed(optimizer)]

    def model(self) -> object:
        return self._model()

    def subject(self) -> Subject:
        alive = [found for each in self._optimizers if (found := each()) is not None]
        return Subject(self._model(), list(map(_unwrapped, alive)))

    def on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self._model())

    def save(self, monitor: Monitor | None) -> str | None:
        if self.own_save is not None:
            self.own_save()
        if self.own_save is not None or monitor is None:
            return None
        subject = self.subject()
        if path := save_loop_state(subject.model, subject.optimizers, monitor):
            return f"saved a checkpoint to {path}"
        return "no checkpoint was written: pass save= to memguard.watch for this model"

    def save_may_fail(self) -> bool:
        return self.own_save is None

    def stop(self, *, at_once: bool) -> None:
        """The loop's own methods end it."""

    def resumable(self, *, between_epochs: bool) -> ResumableLoop:
        subject = self.subject()
        others = [*subject.optimizers, *self.state]
        return ResumableLoop(
            subject.model, others, self.own_save, self.epoch, self.first_epoch, between_epochs
        )


class Watch(Adapter):
    """What ``memguard.watch`` gives. ``on_leak="stop"`` and ``on_limit="stop"`` end its loop."""

    stopped = False
    """Whether memguard ended the loop."""

    def _follow(self, controls: LoopControls) -> None:
        self._controls = controls
        self._started = self._entered = self._is_marked = self._wants_a_look = False
        self._follower: Follower | None = None
        self._phase = Phase.TRAIN
        self._batches = dict.fromkeys(_PHASES, 0)
        self._hooks = ExitStack()

    def __enter__(self) -> Watch:
        self._started = self.stopped = self._is_marked = False
        self._controls.first_epoch = None
        self._entered = True
        rank, ranks = torch_ranks()
        subject, has_session = self._controls.subject, "keras" in sys.modules
        if restarter := self._prepare_restart(rank, ranks):
            restarter.find_point(partial(from_first_rank, model=subject().model))
        self._begin_fit(lambda: Fit(subject, rank=rank, ranks=ranks, has_session=has_session))
        if "torch" in sys.modules:
            with self._session.faults.contain("following the loop"):
                self._follower = _UntilMarked(self) if self._monitor else None
                self._hooks.callback(torch_hooks.listen(self._follower or torch_hooks.Listener()))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._hooks.close()
        self._follower = None
        self._controls.own_save, self._controls.state, self._entered = None, [], False
        if error is not None and not isinstance(error, _Stop):
            self._fail(error)
            return False
        self._end_fit(self._current_controls())
        return True

    def epochs(self, epochs: Iterable[_Item]) -> Iterator[_Item]:
        """Yield from ``epochs``, judging each as the loop comes round."""
        self._note_mark()
        first = epochs.start if type(epochs) is range and epochs.step == 1 else 0  # a resume
        with suppress(OverflowError):
            if self._monitor and (planned := length_hint(epochs)):
                self._monitor.planned_epochs = first + planned
        controls, resumes_at = self._controls, self._resume(first)
        for number, epoch in enumerate(epochs, first):
            if number < resumes_at:
                continue
            controls.epoch = number
            if self._started and self._wants_restart_now(self._current_controls()):
                self._restart(controls, between_epochs=True)
            self._begin_epoch(number, endless=False)
            if self._must_end():
                return
            yield epoch

    def step(self) -> None:
        """Call after each batch, to catch leaks and limits inside an epoch or without epochs."""
        if not self._is_marked:
            self._note_mark()
        if not self._started:
            self._begin_epoch(0, endless=True)
        self._step()

    def _step(self, *, is_inferred: bool = False) -> None:
        phase = self._phase
        done = self._batches[phase] = self._batches[phase] + 1
        if self._monitor and phase in (Phase.TRAIN, Phase.VALIDATION):
            self._monitor.between_batches(done, phase)
        # Only steps that the program marks are known to be the same on all ranks.
        is_shared = phase is Phase.TRAIN and not is_inferred
        can_agree = self._may_halt and (is_shared or self._controls.ranks == 1)
        if can_agree and self._restarter and self._can_wait_for_the_epochs_end(phase, done):
            return
        if can_agree and self._is_time_to_agree(done, self._controls) and self._must_end():
            self._leave_the_loop()

    def _leave_the_loop(self) -> NoReturn:
        raise _Stop

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark part of an epoch as ``validation``, ``checkpoint``, ``epoch_end`` or ``train``."""
        if name not in _PHASES:
            raise ValueError(f"phase cannot be {name!r}: expected one of {', '.join(_PHASES)}")
        self._note_mark()
        if not self._started:
            self._begin_epoch(0, endless=True)
        outer, monitor = self._phase, self._monitor
        self._begin_phase(Phase(name))
        try:
            yield
        finally:
            inner, self._phase = self._phase, outer
        if monitor and inner is Phase.VALIDATION:
            monitor.end_validation()
        if monitor:
            # Unmarked code that follows may train, so only steps can tell it from the epoch's end.
            has_steps = self._batches[Phase.TRAIN] > 0
            is_over = outer is Phase.TRAIN and (has_steps or inner is Phase.TRAIN)
            monitor.enter(Phase.EPOCH_END if is_over else outer)

    def _begin_phase(self, phase: Phase) -> None:
        self._phase, monitor = phase, self._monitor
        if monitor and phase is Phase.VALIDATION:
            self._batches[Phase.VALIDATION] = 0
            monitor.begin_validation()
            monitor.between_batches(0, Phase.VALIDATION)
        elif monitor:
            monitor.enter(phase)

    def _resume(self, first: int) -> int:
        """Put back what a restart saved, and return the first epoch that is yet to be run."""
        restarter, controls = self._restarter, self._controls
        if controls.first_epoch is not None:  # a second loop over epochs would be repeated whole
            controls.first_epoch = sys.maxsize
            return first
        controls.first_epoch = first
        if restarter is None or restarter.point is None:
            return first
        controls.first_epoch = max(first, restarter.point.epoch)
        if (resumable := controls.resumable(between_epochs=True)).is_restorable:
            resumable.load(restarter.folder)
            first = controls.first_epoch
        restarter.load()[1]()
        return first

    def _can_wait_for_the_epochs_end(self, phase: Phase, done: int) -> bool:
        if phase is Phase.VALIDATION and self._monitor:
            return not self._monitor.must_cut_validation(is_saved=False)
        return phase is Phase.TRAIN and done == self._length

    def _note_mark(self) -> None:
        """From the loop's first mark on, only its own count."""
        if not self._entered:
            raise RuntimeError("use the guard inside its block: with memguard.watch(...) as guard:")
        if self._follower and not self._is_marked:
            self._follower.stop_telling()
            self._started, self._batches[Phase.TRAIN] = False, 0
        self._is_marked = True

    def _begin_epoch(self, number: int, *, endless: bool) -> None:
        batches, self._batches[Phase.TRAIN] = self._batches[Phase.TRAIN], 0
        self._started, self._length = True, batches
        self._current_controls()
        if self._monitor:
            self._monitor.begin_epoch(number, batches or None, endless=endless)
            self._monitor.between_batches(0, Phase.TRAIN)
            self._wants_a_look = not batches and self._monitor.wants_a_look_in_training

    def _current_controls(self) -> LoopControls:
        """The process group may be made, or destroyed, inside the block."""
        self._controls.ranks = torch_ranks()[1] if self._may_halt else 1
        return self._controls

    def _must_end(self) -> bool:
        self.stopped |= self._may_halt and self._obey(self._current_controls())
        return self.stopped


class InferredMarks:
    """Marks a watched loop from outside, for a ``Follower``."""

    def __init__(self, guard: Watch) -> None:
        self._guard = guard
        self._is_paused = False

    def step(self) -> None:
        self._guard._step(is_inferred=True)

    def model(self) -> object:
        return self._guard._controls.model()

    def epoch(self, *, endless: bool) -> None:
        guard = self._guard
        guard._controls.epoch += guard._started
        guard._begin_epoch(guard._controls.epoch, endless=endless)

    def begin_validation(self) -> None:
        self._is_paused = False
        self._guard._begin_phase(Phase.VALIDATION)

    def validation_batch(self) -> None:
        if self._is_paused and self._guard._monitor:
            self._guard._monitor.enter(Phase.VALIDATION)
        self._is_paused = False
        self.step()

    def pause_validation(self) -> None:
        self._is_paused = True
        if self._guard._monitor:
            self._guard._monitor.enter(Phase.EPOCH_END)

    def end_validation(self) -> None:
        guard = self._guard
        guard._phase = Phase.TRAIN
        if guard._monitor:
            guard._monitor.end_validation()
            guard._monitor.enter(Phase.TRAIN)


class _UntilMarked(Follower):
    """Takes over at the second step with no mark: ``guard.step()`` follows the first."""

    def __init__(self, guard: Watch) -> None:
        super().__init__()
        self._guard = guard

    def stepped(self, optimizer: Any) -> None:
        guard = self._guard
        if guard._is_marked:
            if guard._wants_a_look and guard._monitor:
                guard._wants_a_look = False
                guard._monitor.look_in_training()
            return
        if self.steps == 1 and self.marks is None:
            self.tell(InferredMarks(guard))
        super().stepped(optimizer)


def _unwrapped(optimizer: object) -> object:
    """Fabric and Accelerate hand out wrappers that pass for the optimizer and hold no state."""
    attributes = instance_dict(optimizer)
    return attributes.get("_optimizer", attributes.get("optimizer", optimizer))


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
