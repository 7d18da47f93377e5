"""One walk that also starts from the frames of a failed call, which still hold its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from memguard.interpreter import clocks
from memguard.interpreter.introspect import class_dict, instance_dict, mro
from memguard.measure.batches import shapes_in
from memguard.measure.scene import models
from memguard.measure.scene.stack import Call, activity_of, statement_of
from memguard.measure.source.locate import usage_search
from memguard.measure.user_code import is_user_file
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.census import census_of, start_walk
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.largest import Largest
from memguard.measure.walk.resolve import Resolver
from memguard.measure.walk.roots import Roots, Subject
from memguard.records import Phase
from memguard.records.observations import Usage
from memguard.records.paths import Route, spell
from memguard.records.scene import Activity, Scene

_OBJECTS = 30_000  # for each tier of roots
_SECONDS = 0.75  # of the two by which an error may be held up


def examine(
    subject: Subject,
    thread: int,
    find_calls: Callable[[], Sequence[Call]],
    suspects: Callable[[Scene], Sequence[Route]],
) -> Scene:
    """The source is read for the holders that ``suspects`` picks."""
    with Catalogue().reading("scene", seconds=_SECONDS) as catalogue:
        # In a call of its own, so that the program's objects are let go before the turn ends.
        scene, searches = _look(subject, thread, find_calls(), suspects, catalogue)
    return replace(scene, usages={route: search() for route, search in searches.items()})


def _look(
    subject: Subject,
    thread: int,
    calls: Sequence[Call],
    suspects: Callable[[Scene], Sequence[Route]],
    catalogue: Catalogue,
) -> tuple[Scene, dict[Route, Callable[[], Usage]]]:
    deadline = clocks.thread_time() + _SECONDS
    owners = list(map(_owner, calls))
    in_models = {n for n, owner in enumerate(owners) if models.is_model(owner, catalogue)}
    in_optimizers = {n for n, owner in enumerate(owners) if models.is_optimizer(owner, catalogue)}
    activity = activity_of(calls, in_models, in_optimizers)

    subject = replace(subject, frames=[call.frame for call in calls])
    variables = [edge for tier in Roots(subject, thread, catalogue).tiers[1:] for edge in tier]
    subject = models.completed(subject, owners, [obj for _, obj in variables], catalogue)
    roots = Roots(subject, thread, catalogue)
    walk = start_walk(roots, catalogue)
    walk.deadline, walk.largest = deadline, Largest()
    for tier in roots.tiers:
        walk.run(tier, _OBJECTS)

    inside = {id(call.frame) for call in calls[min(in_models, default=len(calls)) :]}
    own = {id(frame) for frame in roots.frames if is_user_file(frame.f_code.co_filename)}
    scene = Scene(
        statement_of(calls),
        activity,
        is_evaluating=instance_dict(subject.model).get("training") is False,
        training=models.training_of(subject.optimizers, catalogue),
        census=census_of(walk, {}),
        in_step=frozenset(name for name, frame in roots.homes.items() if frame in inside),
        in_libraries=frozenset(name for name, frame in roots.homes.items() if frame not in own),
        tensors=walk.largest.tensors(),
        shapes=walk.largest.shapes(),
    )
    if activity is Activity.FORWARD:
        outer, inner = owners[min(in_models)], owners[max(in_models)]
        route, progress = models.place_in(outer, inner, catalogue)
        names = (name for name, obj in variables if obj is outer and name not in scene.in_step)
        name = next(filter(str.isidentifier, names), "model")
        inputs = next(
            filter(None, (shapes_in(_arguments(calls[n])) for n in sorted(in_models))), ()
        )
        module = f"{spell([(name, *route)])} ({catalogue.of(inner).name})"
        scene = replace(scene, module=module, progress=progress, inputs=inputs)
    resolver = Resolver(roots, catalogue)
    return scene, {route: usage_search(resolver, route, Phase.TRAIN) for route in suspects(scene)}


def _owner(call: Call) -> object:
    """The object whose method this is, whatever the method calls it."""
    code = call.frame.f_code
    first = read_locals(call.frame).get(code.co_varnames[0]) if code.co_argcount else None
    return first if any(code.co_name in class_dict(cls) for cls in mro(type(first))) else None


def _arguments(call: Call) -> list[object]:
    code, variables = call.frame.f_code, read_locals(call.frame)
    names = (*code.co_varnames[1 : code.co_argcount], "args", "kwargs")
    return [variables[name] for name in names if name in variables]
