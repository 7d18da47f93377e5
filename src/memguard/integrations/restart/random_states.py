"""The global random streams of the libraries that a program has loaded."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

_Stream = tuple[str, Callable[[], object], Callable[[Any], object]]


def capture() -> dict[str, object]:
    return {name: get() for name, get, _ in _streams()}


def restore(states: dict[str, object]) -> None:
    for name, _, put in _streams():
        if name in states:
            put(states[name])


def _streams() -> Iterator[_Stream]:
    yield "python", random.getstate, random.setstate
    if numpy := sys.modules.get("numpy"):
        yield "numpy", numpy.random.get_state, numpy.random.set_state
    if torch := sys.modules.get("torch"):
        yield "torch", torch.get_rng_state, torch.set_rng_state
        for kind in ("cuda", "xpu"):
            if (device := getattr(torch, kind, None)) and device.is_initialized():
                yield kind, device.get_rng_state_all, device.set_rng_state_all
        if torch.backends.mps.is_available():
            yield "mps", torch.mps.get_rng_state, torch.mps.set_rng_state
