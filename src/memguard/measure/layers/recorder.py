"""Learning the shapes that a torch model's modules are called with."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from functools import partial
from typing import Any

from memguard.measure.layers.calls import Call
from memguard.measure.layers.keras_layers import keras_of
from memguard.measure.layers.replica import compiled_source
from memguard.measure.layers.torch_layers import call_hook, is_torch_module, named_children


class InputRecorder:
    """Hooks that note the first call of each module, as shapes and dtypes, until ``close``.

    It does nothing for a Keras model, which knows its shapes.
    """

    def __init__(self, model: object) -> None:
        self.shapes: dict[str, Call] = {}  # by path below the model
        self._handles: list[Any] = []
        if is_torch_module(model) and keras_of(model) is None:
            self._watch(model, "", set())

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _watch(self, module: Any, path: str, seen: set[int]) -> None:
        if id(module) in seen or _hooks_would_change(module):
            return
        seen.add(id(module))
        hook = _Hook(partial(_keep_first, self.shapes, path))
        self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        if compiled_source(module) is None:
            for step, child in named_children(module):
                self._watch(child, path + step, seen)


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


def _hooks_would_change(module: Any) -> bool:
    """The search learns such a module's shapes by running a copy of its parent instead."""
    torch = sys.modules["torch"]
    # With a hook anywhere inside it, this layer leaves its fused inference kernel.
    has_fast_path = isinstance(module, torch.nn.TransformerEncoderLayer) and not module.training
    is_compiled = vars(module).get("_compiled_call_impl") is not None
    return has_fast_path or is_compiled or isinstance(module, torch.jit.ScriptModule)
