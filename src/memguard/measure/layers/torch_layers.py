"""Running torch modules on their own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from memguard.interpreter.introspect import is_a
from memguard.measure.layers.calls import Call, Shape, describe, leaves
from memguard.measure.layers.replica import compiled_source
from memguard.records import HOST


def is_torch_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and is_a(model, torch.nn.Module)


def named_children(module: Any) -> Iterator[tuple[str, Any]]:
    nn = sys.modules["torch"].nn
    if (source := compiled_source(module)) is not None:
        module = source  # the wrapper forwards attribute lookups
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleDict):
            yield f"[{name!r}]", child
        elif name.isdigit() and hasattr(type(module), "__getitem__"):
            yield f"[{name}]", child
        else:
            yield (f".{name}" if name.isidentifier() else f".get_submodule({name!r})"), child


def hookable_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Each module once, with its path, short of those that a hook would make run differently."""
    pending, seen = [("", model)], set()
    while pending:
        path, module = pending.pop()
        if id(module) not in seen and not _minds_hooks(module):
            seen.add(id(module))
            yield path, module
            if compiled_source(module) is None:
                pending += [(path + step, child) for step, child in named_children(module)][::-1]


def _minds_hooks(module: Any) -> bool:
    torch = sys.modules["torch"]
    # With a hook anywhere inside it, this layer leaves its fused inference kernel.
    has_fast_path = isinstance(module, torch.nn.TransformerEncoderLayer) and not module.training
    is_compiled = vars(module).get("_compiled_call_impl") is not None
    return has_fast_path or is_compiled or isinstance(module, torch.jit.ScriptModule)


def call_hook(note: Callable[[Call | None], None]) -> Callable[[Any, Any, Any], None]:
    """A forward pre-hook that passes on a description of each call."""
    torch = sys.modules["torch"]

    def shape_of(value: Any) -> Shape | None:
        if not is_a(value, torch.Tensor) or value.layout != torch.strided:
            return None
        return Shape(tuple(value.shape), _dtype_name(value.dtype), str(value.device))

    def hook(module: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            note(describe(args, kwargs, shape_of, _autocast_dtype(torch)))

    return hook


def run_backward(outputs: Any) -> None:
    torch = sys.modules["torch"]
    roots = [x for x in leaves(outputs) if is_a(x, torch.Tensor) and x.requires_grad]
    if roots:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])


def without_collectives() -> AbstractContextManager[Any]:
    """Make a collective raise. The other ranks are not inspecting, so it would hang."""
    torch = sys.modules["torch"]
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return nullcontext()
    from torch.utils._python_dispatch import TorchDispatchMode

    class NoCollectives(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if "c10d" in operator.namespace:
                raise RuntimeError("it talks to other ranks")
            return operator(*args, **(kwargs or {}))

    mode: AbstractContextManager[Any] = NoCollectives()
    return mode


class TorchLayers:
    def __init__(self, model: Any, training: bool, recorded: Mapping[str, Call]) -> None:
        self._torch = sys.modules["torch"]
        self._training = training
        self._recorded = recorded
        is_compiled = any(
            compiled_source(each) is not None or vars(each).get("_compiled_call_impl")
            for each in model.modules()
        )
        self.remark = "without torch.compile" if is_compiled else "eagerly"

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        return named_children(layer)

    def is_runnable(self, layer: Any) -> bool:
        if isinstance(layer, self._torch.jit.ScriptModule) or compiled_source(layer) is not None:
            return True
        definer = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
        return definer.__name__ not in ("Module", "LightningModule") or "forward" in vars(layer)

    def known_call(self, path: str, layer: Any) -> Call | None:
        return self._recorded.get(path)

    def guessed_call(self, layer: Any) -> Call | None:
        return None

    def tap(self, copy: Any, note: Callable[[Call | None], None]) -> None:
        if not isinstance(copy, self._torch.jit.ScriptModule):
            copy.register_forward_pre_hook(call_hook(note), with_kwargs=True)

    def run_once(self, copy: Any, call: Call) -> None:
        copy.train(self._training)
        with self._torch.no_grad(), without_collectives():
            self._forward(copy, call)

    @contextmanager
    def prepare(self, copy: Any, call: Call) -> Iterator[Callable[[], None]]:
        def step() -> None:
            with self._torch.set_grad_enabled(self._training):
                run_backward(self._forward(copy, call))
            copy.zero_grad()

        copy.train(self._training)
        with without_collectives():
            yield step

    def _forward(self, copy: Any, call: Call) -> Any:
        torch = self._torch
        args, kwargs = call.fill(self._make)
        if call.autocast is None:
            return copy(*args, **kwargs)
        shapes = (x for x in leaves((call.args, call.kwargs)) if isinstance(x, Shape))
        device = torch.device(next((shape.device for shape in shapes), HOST))
        with torch.autocast(device.type, getattr(torch, call.autocast)):
            return copy(*args, **kwargs)

    def _make(self, shape: Shape) -> Any:
        torch = self._torch
        dtype = getattr(torch, shape.dtype)
        if not dtype.is_floating_point:  # zero is a valid index into anything
            return torch.zeros(shape.dims, dtype=dtype, device=shape.device)
        tensor = torch.rand(shape.dims, dtype=dtype, device=shape.device)
        # The clone lets an in-place layer work on its input, which it may not do to a leaf.
        return tensor.requires_grad_(self._training).clone()


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _autocast_dtype(torch: Any) -> str | None:
    if hasattr(torch, "get_autocast_dtype"):
        for device in ("cuda", HOST):
            if torch.is_autocast_enabled(device):
                return _dtype_name(torch.get_autocast_dtype(device))
    return None
