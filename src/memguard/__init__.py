"""Find and fix memory leaks in training runs.

Add ``memguard.lightning.MemGuard`` or ``memguard.keras.MemGuard`` to a fit's callbacks, or wrap a
plain loop in ``memguard.watch``. ``memguard.snapshot`` says who holds memory now.
"""

from __future__ import annotations

import importlib
import os

from memguard import imports

imports.protect(__path__)

from memguard.errors import (  # noqa: E402
    ConfigError,
    LeakError,
    LeakWarning,
    LimitError,
    LogError,
    MemGuardError,
    MemGuardWarning,
    RestartError,
)

TYPE_CHECKING = False  # not ``typing``'s, since this module's own imports are not protected
if TYPE_CHECKING:
    from memguard.config import Config
    from memguard.loop.block import watch
    from memguard.measure.layers.step_profile import profile_step
    from memguard.records import Finding
    from memguard.reporting.log.reader import load_report
    from memguard.reporting.report import Report
    from memguard.snapshots import snapshot

__all__ = [
    "Config",
    "ConfigError",
    "Finding",
    "LeakError",
    "LeakWarning",
    "LimitError",
    "LogError",
    "MemGuardError",
    "MemGuardWarning",
    "Report",
    "RestartError",
    "load_report",
    "profile_step",
    "snapshot",
    "watch",
]

# Imported on first use, which keeps ``import memguard`` nearly free.
_HOMES = {
    "Config": "config",
    "Finding": "records",
    "Report": "reporting.report",
    "load_report": "reporting.log.reader",
    "profile_step": "measure.layers.step_profile",
    "snapshot": "snapshots",
    "watch": "loop.block",
}

# A process that resumes a run must not destroy its files, and the set-up comes before any guard.
if os.path.exists(os.path.join(os.environ.get("MEMGUARD_RUN_DIR") or os.devnull, "restart.json")):
    importlib.import_module("memguard.integrations.restart.files").watch()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'memguard' has no attribute {name!r}")
        # A signal handler's exception would leave a library half imported, for the program too.
        with importlib.import_module("memguard.interpreter.signals").deferred():
            return getattr(importlib.import_module(f"memguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
