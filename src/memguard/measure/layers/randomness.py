"""Keeping the process-wide random streams where they were while layers draw from them."""

from __future__ import annotations

import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

_QUIET_SECONDS = 0.05
_QUIET_ATTEMPTS = 40
_PRIVATE_SEED = 0x6D656D67

_Stream = tuple[Callable[[], Any], Callable[[Any], Any]]


def streams_are_quiet() -> bool:
    """Wait for prefetching threads to stop drawing: a restore would rewind their draws too."""
    before = None
    for _ in range(_QUIET_ATTEMPTS):
        states = [get() for get, _ in _host_streams()]
        now = pickle.dumps([s.tolist() if hasattr(s, "tolist") else s for s in states])
        if now == before:
            return True
        before = now
        time.sleep(_QUIET_SECONDS)
    return False


@contextmanager
def preserved_streams() -> Iterator[None]:
    with ExitStack() as stack:
        for get, put in [*_host_streams(), *_accelerator_streams()]:
            stack.callback(put, get())
        if "tensorflow" in sys.modules:
            stack.enter_context(_other_tensorflow_seeds())
        yield


def _host_streams() -> Iterator[_Stream]:
    yield random.getstate, random.setstate
    if numpy := sys.modules.get("numpy"):
        yield partial(numpy.random.get_state, legacy=False), numpy.random.set_state
    if torch := sys.modules.get("torch"):
        yield torch.get_rng_state, torch.set_rng_state


def _accelerator_streams() -> Iterator[_Stream]:
    if not (torch := sys.modules.get("torch")):
        return
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name, None)
        if backend and backend.is_initialized():
            for generator in backend.default_generators:
                yield generator.get_state, generator.set_state
    if torch.backends.mps.is_available():
        yield torch.mps.get_rng_state, torch.mps.set_rng_state


@contextmanager
def _other_tensorflow_seeds() -> Iterator[None]:
    """Give stateful ``tf.random`` ops seeds that the user's never have.

    Such an op counts its draws inside a kernel cached by seed, which cannot be rewound. The public
    ``set_seed`` would clear that cache and so restart the user's streams.
    """
    context = sys.modules["tensorflow.python.eager.context"].context()
    generators: Any = sys.modules["tensorflow.python.ops.stateful_random_ops"]
    saved = context._seed, getattr(context, "_rng", None), generators.global_generator
    context._rng = _SameSeed() if context._seed is None else random.Random()
    context._seed = _PRIVATE_SEED
    generators.global_generator = None
    try:
        yield
    finally:
        context._seed, context._rng, generators.global_generator = saved


class _SameSeed:
    """Under a global seed each eager call caches a kernel: a leak that an unseeded run lacks."""

    def randint(self, low: int, high: int) -> int:
        return _PRIVATE_SEED
