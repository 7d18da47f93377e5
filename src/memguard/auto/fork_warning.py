"""From 3.12 Python warns of a fork in a process with threads, and would count memguard's."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from typing import cast

# Put in by hand, since ``filterwarnings`` would make every warning that was shown come again.
_FILTER = ("ignore", re.compile("This process .* is multi-threaded"), DeprecationWarning, None, 0)


def silence() -> None:
    """Unless the program has threads of its own."""
    if sys.version_info >= (3, 12) and threading.active_count() == 1:
        _filters().insert(0, _FILTER)


def restore() -> None:
    while _FILTER in (filters := _filters()):
        filters.remove(_FILTER)


def _filters() -> list[object]:
    return cast("list[object]", warnings.filters)
