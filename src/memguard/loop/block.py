"""``memguard.watch``: the ``with`` block, and the marks that a loop can make inside it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, TypeVar

from memguard.config import Config
from memguard.integrations import torch_hooks
from memguard.loop.adapter import PHASES, LoopAdapter
from memguard.loop.controls import LoopControls
from memguard.loop.follower import UntilMarked
from memguard.records import Phase
from memguard.reporting.report import Report

_Item = TypeVar("_Item")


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
        state: What else a stop's checkpoint is to hold, such as a scheduler or a scaler: objects
            with ``state_dict`` and ``load_state_dict``.
        **options: ``config`` and the options, as for the callbacks.
    """
    return Watch(LoopAdapter(LoopControls(model, optimizer, save, state), options))


class Watch:
    """What ``memguard.watch`` gives. ``on_leak="stop"`` and ``on_limit="stop"`` end its loop."""

    def __init__(self, loop: LoopAdapter) -> None:
        self._loop = loop
        self._entered = self._is_marked = False
        self._follower: UntilMarked | None = None
        self._hooks = ExitStack()

    @property
    def config(self) -> Config:
        """The settings in force."""
        return self._loop.config

    @property
    def report(self) -> Report:
        """What has been found in every fit so far. Readable at any time."""
        return self._loop.report

    @property
    def stopped(self) -> bool:
        """Whether memguard ended the loop."""
        return self._loop.stopped

    def __enter__(self) -> Watch:
        self._entered, self._is_marked = True, False
        is_watched = self._loop.enter_block()
        if "torch" in sys.modules:
            with self._loop.faults.contain("following the loop"):
                self._follower = UntilMarked(self._loop) if is_watched else None
                self._hooks.callback(torch_hooks.listen(self._follower or torch_hooks.Listener()))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._hooks.close()
        self._follower, self._entered = None, False
        return self._loop.exit_block(error)

    def epochs(self, epochs: Iterable[_Item]) -> Iterator[_Item]:
        """Yield from ``epochs``, judging each as the loop comes round."""
        self._note_mark()
        yield from self._loop.epochs(epochs)

    def step(self) -> None:
        """Call after each batch, to catch leaks and limits inside an epoch or without epochs."""
        if not self._is_marked:
            self._note_mark()
        if not self._loop.has_started:
            self._loop.begin_epoch(0, endless=True)
        self._loop.step()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark part of an epoch as ``validation``, ``checkpoint``, ``epoch_end`` or ``train``."""
        if name not in PHASES:
            raise ValueError(f"phase cannot be {name!r}: expected one of {', '.join(PHASES)}")
        self._note_mark()
        if not self._loop.has_started:
            self._loop.begin_epoch(0, endless=True)
        with self._loop.phase(Phase(name)):
            yield

    def _note_mark(self) -> None:
        """From the loop's first mark on, only its own count."""
        if not self._entered:
            raise RuntimeError("use the guard inside its block: with memguard.watch(...) as guard:")
        if self._follower and not self._is_marked:
            self._follower.give_way()
        self._is_marked = True
