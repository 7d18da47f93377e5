"""One base class for whichever Lightning packages are installed."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Both write their logger into one shared module as they are imported, and the later one wins.
_PACKAGES = ("pytorch_lightning", "lightning.pytorch")
_SHARED_MODULE = "lightning_utilities.core.rank_zero"
_SHARED_SETTINGS = ("log", "rank_zero_deprecation_category")


def _callback_base() -> Any:
    """Each package has a ``Callback`` of its own, and accepts only that one everywhere."""
    bases: list[type] = []
    failure = None
    with _users_logger_kept():
        for package in _PACKAGES:
            try:
                bases.insert(0, importlib.import_module(package).Callback)
            except ImportError as error:
                failure = error
    if not bases:
        raise ImportError(
            "memguard.lightning needs Lightning: "
            "pip install lightning (or pip install pytorch-lightning)"
        ) from failure
    return type("Callback", tuple(dict.fromkeys(bases)), {"__module__": __name__})


@contextmanager
def _users_logger_kept() -> Iterator[None]:
    has_chosen = any(package in sys.modules for package in _PACKAGES)
    shared = vars(sys.modules[_SHARED_MODULE]) if _SHARED_MODULE in sys.modules else {}
    settings = {name: shared[name] for name in _SHARED_SETTINGS if has_chosen and name in shared}
    yield
    shared.update(settings)


Callback = _callback_base()
