"""What one torch step saves for its backward pass, by module or custom Function."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from memguard.interpreter.introspect import is_a
from memguard.measure.layers.torch_layers import hookable_modules, is_torch_module
from memguard.records.redaction import redact
from memguard.records.units import counted, format_bytes

_OUTSIDE = "(outside any module)"
_ROWS_SHOWN = 10


@dataclass(frozen=True)
class StepProfile:
    """The memory that one step holds between its forward and backward passes."""

    saved_bytes: int  # each storage once, without the model's parameters and buffers
    by_owner: Mapping[str, int]  # largest first; a storage goes to the first owner that saves it
    parameter_bytes: int

    def __str__(self) -> str:
        owners = list(self.by_owner.items())
        shown, rest = owners[:_ROWS_SHOWN], owners[_ROWS_SHOWN:]
        if rest:
            shown.append((counted(len(rest), "other"), sum(size for _, size in rest)))
        rows = [
            ("parameters", self.parameter_bytes),
            ("saved for backward", self.saved_bytes),
            *((f"  {redact(owner)}", size) for owner, size in shown),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {format_bytes(size):>10}" for label, size in rows)


def profile_step(model: object, step: Callable[[], object]) -> StepProfile:
    """Run ``step`` once, and add up the tensors that it saves for the backward pass.

    Args:
        model: The torch module that ``step`` runs. Its submodules name the owners.
        step: Runs one forward pass, with or without the backward pass.

    Example:
        >>> print(profile_step(model, lambda: loss_fn(model(x), y)))
    """
    if not is_torch_module(model):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(step):
        raise TypeError(
            f"step must be a function such as `lambda: model(x).sum()`, not {type(step).__name__}"
        )
    return _Profiler(model).run(step)


class _Profiler:
    def __init__(self, model: Any) -> None:
        self._torch = sys.modules["torch"]
        self._model = model
        self._running = [_OUTSIDE]
        self._saved: Counter[str] = Counter()
        # By identity, since a freed storage's address is soon reused.
        self._seen: WeakSet[Any] = WeakSet(self._state_storages(model))
        self._claims: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def run(self, step: Callable[[], object]) -> StepProfile:
        with ExitStack() as hooks:
            for path, module in hookable_modules(self._model):
                enter, leave = (partial(f, f"model{path}") for f in (self._enter, self._leave))
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            hooks.enter_context(self._hearing_of_functions())
            with self._torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                step()
        parameters = {s for each in self._model.parameters() for s in _storages(each)}
        return StepProfile(
            saved_bytes=self._saved.total(),
            by_owner=dict(self._saved.most_common()),
            parameter_bytes=sum(storage.nbytes() for storage in parameters),
        )

    def _enter(self, path: str, module: Any, args: Any) -> None:
        self._running.append(path)
        # A lazy module has only now made its parameters.
        self._seen.update(self._state_storages(module, recurse=False))

    def _leave(self, path: str, module: Any, args: Any, output: Any) -> None:
        if self._running[-1] == path:
            self._running.pop()

    def _pack(self, tensor: Any) -> tuple[Any, int]:
        if not self._is_in_backward():
            for storage in _storages(tensor):
                if storage not in self._seen and storage.nbytes():
                    self._seen.add(storage)
                    owner = self._claims.get(storage, self._running[-1])
                    self._saved[owner] += storage.nbytes()
        # Keeping the tensor itself would tie an output to its own node in a cycle.
        return tensor.detach(), tensor._version

    def _is_in_backward(self) -> bool:
        """What checkpointing or a reversible block recomputes there is freed again at once."""
        task_id = getattr(self._torch._C, "_current_graph_task_id", None)
        return task_id is not None and task_id() != -1

    @contextmanager
    def _hearing_of_functions(self) -> Iterator[None]:
        """The pack hook is not told who saves, but a custom Function declares it beforehand."""
        context = self._torch.autograd.function.FunctionCtx
        save = context.save_for_backward

        def save_and_claim(ctx: Any, *tensors: Any) -> None:
            function = getattr(ctx, "_forward_cls", None)
            if function is not None and not function.__module__.startswith("torch."):
                for tensor in (each for each in tensors if isinstance(each, self._torch.Tensor)):
                    self._claims.update(dict.fromkeys(_storages(tensor), function.__name__))
            save(ctx, *tensors)

        context.save_for_backward = save_and_claim
        try:
            yield
        finally:
            context.save_for_backward = save

    def _state_storages(self, module: Any, recurse: bool = True) -> Iterator[Any]:
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            yield from _storages(tensor)


def _unpack(packed: tuple[Any, int]) -> Any:
    tensor, version = packed
    # Autograd leaves this check to the hooks once there are any.
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)} is at version {tensor._version}; "
            f"expected version {version} instead"
        )
    return tensor


def _storages(tensor: Any) -> Iterator[Any]:
    from memguard.runtimes.torch_tensors import SPARSE_PARTS

    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):  # a DTensor's own storage has the global size
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout in SPARSE_PARTS:
        parts = [get(tensor.detach()) for get in SPARSE_PARTS[tensor.layout]]
    else:
        yield from [tensor.untyped_storage()] if tensor.layout == torch.strided else []
        return
    for part in parts:
        if is_a(part, torch.Tensor):
            yield from _storages(part)
