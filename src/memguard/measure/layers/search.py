"""Finding the deepest layer whose calls leave memory behind."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from tqdm import tqdm

from memguard.measure.counters.heap import Heap, heap_is_counted
from memguard.measure.counters.reader import device_counters
from memguard.measure.layers.calls import Call
from memguard.measure.layers.family import Family
from memguard.measure.layers.keras_layers import KerasLayers, keras_of
from memguard.measure.layers.randomness import preserved_streams, streams_are_quiet
from memguard.measure.layers.replica import CannotCopyError, replicate
from memguard.measure.layers.torch_layers import TorchLayers, is_torch_module
from memguard.records import HOST
from memguard.records.redaction import redact
from memguard.records.units import KIB, counted

_ROUNDS = 5
_CALLS_PER_ROUND = 6
_MIN_BYTES_PER_CALL = KIB


@dataclass(frozen=True)
class LayerLeak:
    path: str  # what the user would type after the model; empty for the model's own code
    bytes_per_call: int


@dataclass(frozen=True)
class LayerSearch:
    leak: LayerLeak | None
    note: str


def find_leaking_layer(
    model: object, *, training: bool, inputs: object | None = None
) -> LayerSearch:
    """Run a copy of each layer on made-up inputs, and name the one that leaks most.

    Args:
        model: A Keras model or a torch module. It is only read.
        training: Whether to run in training mode, with a backward pass.
        inputs: For a torch module, the ``shapes`` of an ``InputRecorder``.
    """
    family: Family
    if keras_of(model):
        family = KerasLayers(model, training)
    elif not is_torch_module(model):
        return _declined(f"{type(model).__name__} is neither a Keras model nor a torch module")
    elif isinstance(inputs, Mapping) and inputs:
        family = TorchLayers(model, training, inputs)
    else:
        return _declined("no module's input shapes were recorded")
    if not streams_are_quiet():
        return _declined("another thread keeps drawing random numbers")

    search = _Search(family, model)
    # Keras' name counters and global seed generator, torch's gradient, inference and autocast
    # modes and TensorFlow's scopes all belong to a thread, so a new one has its own.
    with preserved_streams(), warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        try:
            return thread.submit(search.run).result()
        finally:
            search.interrupted.set()


def _declined(reason: str) -> LayerSearch:
    return LayerSearch(None, f"layers were not inspected: {reason}")


@dataclass
class _Layer:
    path: str
    live: Any
    call: Call | None
    children: list[_Layer] = field(default_factory=list)

    def below(self) -> Iterator[_Layer]:
        """The descendants, each after its own."""
        for child in self.children:
            yield from child.below()
            yield child

    def note_call(self, call: Call | None) -> None:
        self.call = self.call or call


class _Search:
    def __init__(self, family: Family, model: object) -> None:
        self.interrupted = threading.Event()
        self._family = family
        self._root = self._layer("", model, {id(model)})

    def run(self) -> LayerSearch:
        self._learn_calls(self._root)
        layers = [x for x in (*self._root.below(), self._root) if self._family.is_runnable(x.live)]
        leaks: dict[str, LayerLeak] = {}
        skipped: list[str] = []
        searched = 0
        for layer in _Progress(layers, "memguard: layers", leave=False, disable=None, unit="layer"):
            if self.interrupted.is_set():
                break
            if any(each.path in leaks for each in layer.below()):
                continue
            try:
                leak = self._try(layer)
            except Exception as error:  # the user's layer may refuse made-up inputs in any way
                skipped.append(f"model{redact(layer.path)}, as {_reason(error)}")
                continue
            searched += 1
            if leak:
                leaks[layer.path] = leak
        worst = max(leaks.values(), key=lambda leak: leak.bytes_per_call, default=None)
        return LayerSearch(worst, self._note(searched, skipped, len(leaks)))

    def _note(self, searched: int, skipped: list[str], leaking: int) -> str:
        parts = [f"ran {counted(searched, 'layer')} in isolation, {self._family.remark}"]
        if leaking > 1:
            parts.append(f"{leaking} of them leak")
        if skipped:
            parts.append(f"skipped {len(skipped)} (first {skipped[0]})")
        if not heap_is_counted():
            parts.append("this allocator has no counters, so host leaks were not visible")
        return "; ".join(parts)

    def _layer(self, path: str, live: Any, seen: set[int]) -> _Layer:
        layer = _Layer(path, live, self._family.known_call(path, live))
        for step, child in self._family.children(live):
            if id(child) not in seen:
                seen.add(id(child))
                layer.children.append(self._layer(path + step, child, seen))
        return layer

    def _learn_calls(self, layer: _Layer) -> None:
        """Fill in the calls that are not on record, by watching a copy of the parent run."""
        family = self._family
        with suppress(Exception):  # a layer left without a call is reported as skipped
            layer.call = layer.call or family.guessed_call(layer.live)
            unknown = [x for x in layer.below() if not x.call and family.is_runnable(x.live)]
            if layer.call and unknown and not self.interrupted.is_set():
                with replicate(layer.live) as replica:
                    for each in unknown:
                        family.tap(replica.copy(each.live), each.note_call)
                    family.run_once(replica.copy(layer.live), layer.call)
        for child in layer.children:
            self._learn_calls(child)

    def _try(self, layer: _Layer) -> LayerLeak | None:
        with self._copy_of(layer) as step:
            rates = self._steady_growth(partial(_repeat, step))
        # What a layer keeps in its own attributes dies with its copy, and is no native leak.
        lasting = self._steady_growth(partial(self._run_new_copy, layer)) if rates else {}
        native = [rate for device, rate in rates.items() if device in lasting]
        return LayerLeak(redact(layer.path), max(native)) if native else None

    @contextmanager
    def _copy_of(self, layer: _Layer) -> Iterator[Callable[[], None]]:
        if layer.call is None:
            raise CannotCopyError("its inputs are unknown")
        with (
            replicate(layer.live) as replica,
            self._family.prepare(replica.copy(layer.live), layer.call) as step,
        ):
            yield step

    def _run_new_copy(self, layer: _Layer) -> None:
        with self._copy_of(layer) as step:
            _repeat(step)

    def _steady_growth(self, run_round: Callable[[], None]) -> dict[str, int]:
        """Bytes per call on each device that grows in every round after a warm-up."""
        run_round()
        heap = Heap()
        before = _bytes_in_use(heap)
        rises: dict[str, list[float]] = {device: [] for device in before}
        for _ in range(_ROUNDS):
            run_round()
            after = _bytes_in_use(heap)
            for device in list(rises):
                rises[device].append((after[device] - before[device]) / _CALLS_PER_ROUND)
            # One flat round is forgiven: the collector may have freed something unrelated.
            rises = {
                device: each
                for device, each in rises.items()
                if sum(rise < _MIN_BYTES_PER_CALL for rise in each) <= 1
            }
            if not rises:
                break
            before = after
        return {device: round(median(each)) for device, each in rises.items()}


class _Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar


def _bytes_in_use(heap: Heap) -> dict[str, int]:
    # Only the young generations, which the allocations here would have collected anyway.
    if gc.isenabled():
        gc.collect(1)
    devices = {name: counters.in_use for name, counters in device_counters().items()}
    return {HOST: heap.in_use() if heap_is_counted() else 0, **devices}


def _repeat(step: Callable[[], None]) -> None:
    for _ in range(_CALLS_PER_ROUND):
        step()


def _reason(error: Exception) -> str:
    # Another error's message could quote the user's data.
    return str(error) if isinstance(error, CannotCopyError) else f"it raised {type(error).__name__}"
