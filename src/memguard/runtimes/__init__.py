"""What each array library knows, loaded only once the user has imported that library."""

from __future__ import annotations

import importlib
import sys
from functools import cache

from memguard.runtimes.base import Runtime

# The order decides who reads a type that two libraries claim: a Keras layer is a torch module.
_MODULES = {
    "keras": "keras",
    "tf_keras": "keras",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "jax": "jax",
    "numpy": "numpy",
    "pyarrow.ipc": "arrow",  # among the last that it imports, so the rest is ready
}


def loaded() -> list[Runtime]:
    """The runtimes of the libraries imported so far."""
    wanted = dict.fromkeys(ours for theirs, ours in _MODULES.items() if sys.modules.get(theirs))
    return list(map(_runtime, wanted))


@cache
def _runtime(name: str) -> Runtime:
    runtime: Runtime = importlib.import_module(f"{__name__}.{name}").RUNTIME
    return runtime
