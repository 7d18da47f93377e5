"""What a PyTorch loop does that can be heard from outside it. Light enough for any process.

Each thread has at most one listener. Nothing here is in place unless there is one.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from memguard.interpreter import turns
from memguard.measure import batches

_Wrap = Callable[[Any], Callable[..., Any]]


class Listener:
    def stepped(self, optimizer: Any) -> None:
        """An optimizer has taken a step."""

    def opened(self, loader: Any, iterator: Any) -> None:
        """A pass over a ``DataLoader`` begins."""

    def drawing(self, iterator: Any) -> None:
        """The program asks for a batch."""

    def exhausted(self, iterator: Any) -> None:
        """There was none left."""

    def switched(self, training: bool) -> None:
        """``eval()`` was called, or ``train()`` after ``hear_next_train``."""

    def displaced(self) -> None:
        """The thread has a listener of its own now."""


_nobody = _default = Listener()
_listeners: dict[int, Listener] = {}  # by thread
_patches: dict[tuple[type, str], tuple[Any, Any]] = {}  # the original, and its wrapper
_step_hook: Any = None
_is_compiling: Callable[[], bool] = bool


def listen_everywhere(listener: Listener) -> None:
    """For good, on each thread that has no listener of its own."""
    global _default
    _default = listener
    _install()


def listen(listener: Listener) -> Callable[[], None]:
    """On this thread, until the function that this returns is called."""
    thread = threading.get_ident()
    outer = _listeners.get(thread)
    (outer or _default).displaced()
    _listeners[thread] = listener
    if "torch.optim.optimizer" in sys.modules:
        _install()

    def stop() -> None:
        _listeners.pop(thread, None)
        if outer:
            _listeners[thread] = outer
        elif not _listeners and _default is _nobody:
            _uninstall()

    return stop


def hear_next_train() -> None:
    """``train`` calls itself for each submodule, so it is wrapped only while it is awaited."""
    _patch(sys.modules["torch"].nn.Module, "train", _heard_train)


def _install() -> None:
    global _step_hook, _is_compiling
    torch, loaders = sys.modules["torch"], sys.modules.get("torch.utils.data.dataloader")
    _is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
    optimizers = sys.modules["torch.optim.optimizer"]
    # A thread that is running other hooks would raise as their table grows.
    is_safe = turns.is_only_thread() or not getattr(
        optimizers, "_global_optimizer_post_hooks", None
    )
    register = getattr(optimizers, "register_optimizer_step_post_hook", None)
    if register and is_safe and _step_hook is None:
        _step_hook = register(_after_step)
    _patch(torch.nn.Module, "eval", _heard_eval)
    if iterator := getattr(loaders, "_BaseDataLoaderIter", None):
        _patch(torch.utils.data.DataLoader, "__iter__", _heard_iter)
        _patch(iterator, "__next__", _heard_next)


def _uninstall() -> None:
    global _step_hook
    for owner, name in list(_patches):
        _unpatch(owner, name)
    if _step_hook is not None and turns.is_only_thread():  # or it stays, and tells nobody
        _step_hook.remove()
        _step_hook = None


def _patch(owner: type, name: str, wrap: _Wrap) -> None:
    original = vars(owner)[name]
    pair = original, wraps(original)(wrap(original))
    if _patches.setdefault((owner, name), pair) is pair:
        setattr(owner, name, pair[1])


def _unpatch(owner: type, name: str) -> None:
    """A wrapper that someone else has wrapped in turn must stay."""
    original, wrapper = _patches.get((owner, name), (None, None))
    if vars(owner)[name] is wrapper:
        setattr(owner, name, original)
        _patches.pop((owner, name), None)


def _listener() -> Listener:
    return _listeners.get(threading.get_ident(), _default)


# ``torch.compile`` traces each of these. It must find nothing to do, or it would break its graph.


def _after_step(optimizer: Any, _args: object, _kwargs: object) -> None:
    if not _is_compiling():
        _listener().stepped(optimizer)


def _heard_iter(original: Any) -> Callable[..., Any]:
    def __iter__(self: Any) -> Any:
        iterator = original(self)
        if not _is_compiling():
            _listener().opened(self, iterator)
        return iterator

    return __iter__


def _heard_next(original: Any) -> Callable[..., Any]:
    def __next__(self: Any) -> Any:
        if _is_compiling():
            return original(self)
        _listener().drawing(self)
        try:
            batch = original(self)
        except StopIteration:
            _listener().exhausted(self)
            raise
        batches.OF_THIS_PROCESS.note(batch, ("loader", sys.modules["torch"].is_grad_enabled()))
        return batch

    return __next__


def _heard_eval(original: Any) -> Callable[..., Any]:
    def eval(self: Any) -> Any:
        result = original(self)
        if not _is_compiling():
            _listener().switched(training=False)
        return result

    return eval


def _heard_train(original: Any) -> Callable[..., Any]:
    def train(self: Any, mode: bool = True) -> Any:
        if mode is True and not _is_compiling():
            _unpatch(sys.modules["torch"].nn.Module, "train")
            _listener().switched(training=True)
        return original(self, mode)

    return train


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)
