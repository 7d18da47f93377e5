"""Finding the place inside an epoch again, by drawing its batches as they were drawn before."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from memguard.errors import RestartError
from memguard.integrations.restart import marks, objects
from memguard.integrations.restart.inventory import Inventory, Route, Scope, View
from memguard.measure import random_streams

_SAMPLES_TRIED = 4
_NUMBERS = (bool, int, float)


class Draws(NamedTuple):
    """What the batches to come follow from."""

    streams: Mapping[str, Any]  # the process's
    own: Mapping[Route, object]  # the generators and counters of a loader, or of its dataset

    @classmethod
    def of(cls, source: object) -> Draws:
        view, own = View(_scope(source)), dict[Route, object]()
        for route, obj, members in view.walk():
            if access := objects.access_to_generator(obj):
                own[route] = access.get(obj)
            elif members and not objects.is_container(obj):
                numbers = (pair for pair in members.items() if type(pair[1]) in _NUMBERS)
                own |= {(*route, name): n for name, n in numbers if n != os.getpid()}
        return cls(random_streams.capture(), own)

    def restore(self, source: object) -> None:
        view = View(_scope(source))
        for route, value in self.own.items():
            with suppress(KeyError):  # the first sample makes it
                if type(value) in _NUMBERS:
                    objects.assign(view.follow(route[:-1]), route[-1], value)
                elif access := view.access_to(generator := view.follow(route)):
                    access.put(generator, value)
        random_streams.restore(self.streams)


class Ahead(NamedTuple):
    """The data past the restart point."""

    drawn: list[Any]  # batches that the framework had taken, and not yet trained on
    following: list[Any]  # the last is the first to be made with the generators as they were saved


def find_place(
    loader: object,
    start: Draws,
    ahead: Ahead,
    read: Callable[[], tuple[list[Any], Iterator[Any]]],
    put_back: Callable[[], None],
) -> None:
    """``read`` goes from the start of the pass to the point. It returns those drawn, and the rest.

    The steps drew random numbers between the batches, and now none does. So the batches may come
    out otherwise, which does no harm if the next one is what it was going to be.
    """
    put_back()
    saved, before = Draws.of(loader), Inventory(_scope(loader))
    start.restore(loader)
    drawn, rest = read()
    has_moved = any(each.is_changed for each in before.compare(_scope(loader)))
    if has_moved or marks.digest(drawn) != marks.digest(ahead.drawn):
        put_back()
        saved.restore(loader)
        following = list(islice(rest, len(ahead.following)))
        if marks.digest(following[-1:]) != marks.digest(ahead.following[-1:]):
            raise RestartError("the data of the epoch comes in another order when it is read again")
        start.restore(loader)
        read()
    put_back()
    saved.restore(loader)


def samplers_of(loader: object) -> Iterator[Any]:
    for name in ("sampler", "batch_sampler"):
        if (sampler := getattr(loader, name, None)) is not None:
            yield sampler
            yield from samplers_of(sampler)


def draws_random_numbers(loader: Any) -> bool:
    """Whether making a batch does, found by making one."""
    source = dataset, collate = loader.dataset, loader.collate_fn
    before = Draws.of(source)
    with suppress(Exception):  # it may load only inside a worker
        collate([dataset[index] for index in range(min(len(dataset), _SAMPLES_TRIED))])
        return marks.digest(Draws.of(source)) != marks.digest(before)
    return True


def _scope(source: object) -> Scope:
    return Scope({"loader": source}, with_variables=False)
