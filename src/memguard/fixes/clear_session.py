"""Keras' ``clear_session`` for its effect on the backend's caches, with the settings kept."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from memguard.fixes.base import Attempt

_BACKEND_CACHES = {
    "tensorflow": "tensorflow's default graph and kernel cache",
    "torch": "torch.compile's caches",
}


def clear_session() -> Attempt:
    """Clear the session of each imported Keras and collect. Call it only as a fit ends."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    legacy: Any = sys.modules.get("tf_keras.src.backend")
    if reason := obstacle():
        return Attempt(False, reason)

    backends = set()
    with ExitStack() as stack:
        # Restored last: tf_keras files its names under the default graph, which both replace.
        if hasattr(legacy, "PER_GRAPH_OBJECT_NAME_UIDS"):
            stack.enter_context(_tf_keras_state_kept(legacy))
            legacy.clear_session()
            backends.add("tensorflow")
        if hasattr(state, "GLOBAL_STATE_TRACKER"):
            backends.add(_clear_keras(sys.modules["keras"], state))
    if not backends:
        return Attempt(False, "this version of keras keeps its settings in an unknown place")
    gc.collect()
    caches = " and ".join(_BACKEND_CACHES.get(name, "the session") for name in sorted(backends))
    return Attempt(True, f"cleared {caches} and collected garbage, keeping the keras settings")


def obstacle() -> str | None:
    if "keras" not in sys.modules and "tf_keras" not in sys.modules:
        return "keras is not imported"
    # Scopes and graphs live on the default graph, which ``clear_session`` replaces.
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.distribute.has_strategy():
        return "inside a tf.distribute scope, which clear_session would break"
    if tf is not None and not tf.executing_eagerly():
        return "tensorflow is building a graph, which clear_session would discard"
    return None


def _clear_keras(keras: Any, state: Any) -> str:
    # The tracker holds every thread's settings, seeds, name counters and open scopes, and no
    # model. Putting it back whole also covers settings that a later Keras adds.
    tracker = state.GLOBAL_STATE_TRACKER
    distribution = keras.distribution.distribution()
    try:
        keras.backend.clear_session(free_memory=False)
    finally:
        state.GLOBAL_STATE_TRACKER = tracker
        keras.distribution.set_distribution(distribution)
    backend: str = keras.backend.backend()
    return backend


@contextmanager
def _tf_keras_state_kept(backend: Any) -> Iterator[None]:
    counters = backend.PER_GRAPH_OBJECT_NAME_UIDS
    layer_names = backend.get_default_graph_uid_map()
    prefixes = counters.get(backend.get_graph())
    observed_names = set(backend.OBSERVED_NAMES)
    phase = backend.learning_phase() if backend.global_learning_phase_is_set() else None
    try:
        yield
    finally:
        backend.get_default_graph_uid_map().update(layer_names)
        if prefixes is not None:
            counters[backend.get_graph()] = prefixes
        backend.OBSERVED_NAMES.update(observed_names)
        if phase is not None:
            backend.deprecated_internal_set_learning_phase(phase)
