"""Keeping the process-wide random streams where they were while layers draw from them."""

from __future__ import annotations

import pickle
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from memguard.measure.random_streams import all_streams, host_streams

_QUIET_SECONDS = 0.05
_QUIET_ATTEMPTS = 40
_PRIVATE_SEED = 0x6D656D67


def streams_are_quiet() -> bool:
    """Wait for prefetching threads to stop drawing: a restore would rewind their draws too."""
    before = None
    for _ in range(_QUIET_ATTEMPTS):
        states = [stream.get() for stream in host_streams()]
        now = pickle.dumps([s.tolist() if hasattr(s, "tolist") else s for s in states])
        if now == before:
            return True
        before = now
        time.sleep(_QUIET_SECONDS)
    return False


@contextmanager
def preserved_streams() -> Iterator[None]:
    with ExitStack() as stack:
        for stream in all_streams():
            stack.callback(stream.put, stream.get())
        if "tensorflow" in sys.modules:
            stack.enter_context(_other_tensorflow_seeds())
        yield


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
