"""The process-wide random streams of the libraries that a program has loaded."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple


class Stream(NamedTuple):
    name: str  # a restart saves the state under it
    get: Callable[[], Any]
    put: Callable[[Any], object]


def capture() -> dict[str, object]:
    return {stream.name: stream.get() for stream in all_streams()}


def restore(states: Mapping[str, object]) -> None:
    for stream in all_streams():
        if stream.name in states:
            stream.put(states[stream.name])


def all_streams() -> list[Stream]:
    return [*host_streams(), *_accelerator_streams()]


def host_streams() -> Iterator[Stream]:
    yield Stream("python", random.getstate, random.setstate)
    if numpy := sys.modules.get("numpy"):
        yield Stream("numpy", partial(numpy.random.get_state, legacy=False), numpy.random.set_state)
    if torch := sys.modules.get("torch"):
        yield Stream("torch", torch.get_rng_state, torch.set_rng_state)


def _accelerator_streams() -> Iterator[Stream]:
    if not (torch := sys.modules.get("torch")) or torch.utils.data.get_worker_info():
        return  # a forked worker must not touch a device
    for kind in ("cuda", "xpu"):
        if (device := getattr(torch, kind, None)) and device.is_initialized():
            yield Stream(kind, device.get_rng_state_all, partial(_put_on_cards, device))
    if torch.backends.mps.is_available():
        yield Stream("mps", torch.mps.get_rng_state, torch.mps.set_rng_state)


def _put_on_cards(device: Any, states: list[Any]) -> None:
    """A job may be requeued onto fewer cards, and torch does not check that each is there."""
    device.set_rng_state_all(states[: device.device_count()])
