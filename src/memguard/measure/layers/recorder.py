"""Learning the shapes that a torch model's modules are called with."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

from memguard.measure.layers.calls import Call
from memguard.measure.layers.keras_layers import keras_of
from memguard.measure.layers.torch_layers import call_hook, hookable_modules, is_torch_module


class InputRecorder:
    """Hooks that note the first call of each module, as shapes and dtypes, until ``close``.

    It does nothing for a Keras model, which knows its shapes.
    """

    def __init__(self, model: object) -> None:
        self.shapes: dict[str, Call] = {}  # by path below the model
        self._handles: list[Any] = []
        if is_torch_module(model) and keras_of(model) is None:
            for path, module in hookable_modules(model):
                hook = _Hook(partial(_keep_first, self.shapes, path))
                self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class _Hook:
    def __init__(self, note: Any) -> None:
        self._record = call_hook(note)

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        self._record(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A model saved meanwhile gets a hook that does nothing and loads without memguard.
        return getattr, (nullcontext(), "__exit__")


def _keep_first(shapes: dict[str, Call], path: str, call: Call | None) -> None:
    if call is not None:
        shapes.setdefault(path, call)
