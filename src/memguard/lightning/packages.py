"""One base class for whichever Lightning packages are installed."""

from __future__ import annotations

import importlib
from typing import Any


def _callback_base() -> Any:
    """Each package has a ``Callback`` of its own, and accepts only that one everywhere."""
    bases, failure = [], None
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(importlib.import_module(package).Callback)
        except ImportError as error:
            failure = failure or error
    if not bases:
        raise ImportError(
            "memguard.lightning needs Lightning: "
            "pip install lightning (or pip install pytorch-lightning)"
        ) from failure
    return type("Callback", tuple(dict.fromkeys(bases)), {"__module__": __name__})


Callback = _callback_base()
