"""Which model a program was running, in which layer, and what training it takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from memguard.interpreter.introspect import class_name
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.roots import Subject
from memguard.records.paths import Route
from memguard.records.scene import Training
from memguard.runtimes import torch_optimizers

_MOST_LAYERS = 10_000
_MOST_MODELS = 16


def is_model(obj: object, catalogue: Catalogue) -> bool:
    reader = catalogue.of(obj).reader
    return reader.model and reader.state is not None and reader.trains is None


def is_optimizer(obj: object, catalogue: Catalogue) -> bool:
    return catalogue.of(obj).reader.trains is not None


def completed(
    subject: Subject, running: Sequence[object], variables: Sequence[object], catalogue: Catalogue
) -> Subject:
    """With the models that are running or have an optimizer. Failing those, with the largest."""
    found = (each for each in (*running, *variables) if is_optimizer(each, catalogue))
    optimizers = _distinct([*subject.optimizers, *found])
    trained = {id(parameter) for each in optimizers for parameter in _parameters(each, catalogue)}
    idle = _distinct(each for each in variables if is_model(each, catalogue))[:_MOST_MODELS]
    states = [(model, LiveState(Subject(model), catalogue)) for model in idle]
    states.sort(key=lambda pair: -pair[1].sizes.total())
    models = [
        *([] if subject.model is None else [subject.model]),
        *(model for model, state in states if not trained.isdisjoint(state.tensors)),
        *[each for each in running if is_model(each, catalogue)][:1],
    ] or [model for model, _ in states[:1]]
    model, *companions = _distinct(models) or [None]
    return replace(subject, model=model, optimizers=optimizers, companions=companions)


def place_in(model: object, layer: object, catalogue: Catalogue) -> tuple[Route, float]:
    """The route to a layer, and the share of the model's layers that end with it or before."""
    layers = list(islice(_layers(model, (), {id(model)}, catalogue), _MOST_LAYERS))
    for number, (route, each) in enumerate(layers, start=1):
        if each is layer:
            return route, number / len(layers)
    return (), 1.0


def training_of(optimizers: Sequence[object], catalogue: Catalogue) -> Training:
    def size(tensors: Iterable[object]) -> int:
        arrays = ((each, catalogue.of(each).reader.array) for each in tensors)
        return sum(n for each, array in arrays if array for *_, n in array.blocks(each))

    parts = []
    for optimizer in optimizers:
        trained = size(torch_optimizers.trainable(_parameters(optimizer, catalogue)))
        state = trained * torch_optimizers.state_per_parameter(optimizer, size)
        parts.append(Training(class_name(type(optimizer)), trained, round(state)))
    largest = max(parts, key=lambda part: part.trained, default=Training())
    return Training(largest.optimizer, sum(p.trained for p in parts), sum(p.state for p in parts))


def _parameters(optimizer: object, catalogue: Catalogue) -> list[object]:
    trains = catalogue.of(optimizer).reader.trains
    return trains(optimizer) if trains else []


def _layers(
    model: object, route: Route, seen: set[int], catalogue: Catalogue
) -> Iterator[tuple[Route, object]]:
    """Each after its own layers, which is the order in which most models finish running them."""
    for step, child in catalogue.of(model).edges(model, 0):
        if id(child) not in seen and is_model(child, catalogue):
            seen.add(id(child))
            yield from _layers(child, (*route, step), seen, catalogue)
    yield route, model


def _distinct(objects: Iterable[object]) -> list[object]:
    return list({id(each): each for each in objects}.values())
