"""Python imports this as it starts, in every process below ``memguard run``.

The launched program, its ranks and scripts are watched from here on. In any other process it
waits for a framework: that may be an unrelated tool, or an interpreter without memguard.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False  # importing typing would slow down every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_INSTALLERS = {
    "lightning.pytorch": "guard_trainers",
    "pytorch_lightning": "guard_trainers",
    "keras": "guard_fits",
    "tf_keras": "guard_fits",
    "transformers.trainer": "guard_transformers",
    "torch": "guard_loops",
}
_replaying: dict[str, Callable[[ModuleType], None]] = {}  # by library, under on_limit: restart


class _FrameworkFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _INSTALLERS and name not in _replaying:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _GuardingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _GuardingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            signals = importlib.import_module("memguard.interpreter.signals")
        except (ImportError, SyntaxError, TypeError) as error:  # another, older interpreter
            return _say_unguarded(name, error)
        with signals.deferred():
            try:
                if name in _replaying:
                    _replaying[name](module)
                if installer := _INSTALLERS.get(name):
                    getattr(importlib.import_module("memguard.cli.attach"), installer)(module)
            except Exception as error:
                _say_unguarded(name, error)


def _say_unguarded(name: str, error: Exception) -> None:
    try:
        reason = importlib.import_module("memguard.records.redaction").redact(repr(error))
    except (ImportError, SyntaxError, TypeError):  # the message may hold a secret
        reason = type(error).__name__
    print(f"memguard: cannot guard {name} in this process: {reason}", file=sys.stderr)


def _begin_replay() -> None:
    """Before the program's first line, since its set-up is to run the same way each time."""
    try:
        replay = _import_early("memguard.integrations.restart.replay")
    except (ImportError, SyntaxError, TypeError):  # another, older interpreter
        return
    _replaying.update(replay.begin())


def _watch_from_the_start() -> None:
    script = sys.argv[0] if sys.argv else ""
    is_launched = os.environ.get("MEMGUARD_LAUNCHER") == str(os.getppid())
    is_installed = "-packages" in script or os.path.dirname(script) == os.path.dirname(
        sys.executable
    )
    is_a_script = script.endswith(".py") and not is_installed
    if not (is_launched or is_a_script or (script == "-m" and "TORCHELASTIC_RUN_ID" in os.environ)):
        return
    try:
        _import_early("memguard.auto.watcher").watch_the_program()
    except Exception as error:
        if is_launched:  # any other may be an interpreter without memguard
            _say_unguarded("the program", error)


def _import_early(name: str) -> ModuleType:
    """The script's folder is not on the path yet, and memguard must know the names it will take."""
    script = sys.argv[0] if sys.argv else ""
    folder = os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else os.getcwd()
    importlib.import_module("memguard")
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(folder)


def _step_aside() -> None:
    """Leave ``sys.path`` as the program expects it, and run the file that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _FrameworkFinder())
    _step_aside()
    _watch_from_the_start()
    if os.environ.get("MEMGUARD_SEED"):
        _begin_replay()
