"""Keeping the program's files out of memguard's imports, and memguard's out of the program's.

A script's folder comes first on ``sys.path``, so a ``statistics.py`` there hides the standard one.
While memguard imports, the real module takes that name, and afterwards the program has it back.
Without such a file, nothing is exchanged.

This module loads before it can protect anything, so it imports only what start-up has loaded.
"""

from __future__ import annotations

import _thread
import builtins
import os
import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, PathFinder, SourceFileLoader
from time import thread_time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

# With theirs. Not the frameworks, of which memguard must get the copy that the program has.
DEPENDENCIES = frozenset(
    {"psutil", "pynvml", "tqdm", "yaml", "jinja2", "markupsafe", "memray", "plotly"}
    | {"pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection"}
)
_NEEDED = DEPENDENCIES | sys.stdlib_module_names - set(sys.builtin_module_names)
_STANDARD = os.path.dirname(getattr(os, "__file__", ""))
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "lib-dynload", "DLLs")

_listings: dict[str, tuple[frozenset[str], frozenset[str]]] = {}
_hidden_by_path: dict[tuple[str, ...], dict[str, str]] = {}


def protect(package_path: Iterable[str]) -> None:
    """From now on, run each module of this package and those below it inside ``own_imports``."""
    for folder in package_path:
        if os.path.isfile(os.path.join(folder, "__init__.py")):  # not in an archive
            sys.path_importer_cache[folder] = FileFinder(folder, (_Loader, SOURCE_SUFFIXES))


def take_compiling_seconds() -> float:
    """What compiling this package has cost since the last call. Nothing, with cached bytecode."""
    seconds, _Loader.compiling_seconds = _Loader.compiling_seconds, 0.0
    return seconds


class _Loader(SourceFileLoader):
    compiling_seconds = 0.0

    def source_to_code(self, *args: Any, **kwargs: Any) -> CodeType:  # type: ignore[override]
        started = thread_time()
        code = super().source_to_code(*args, **kwargs)
        _Loader.compiling_seconds += thread_time() - started
        return code

    def exec_module(self, module: ModuleType) -> None:
        protect(vars(module).get("__path__", ()))
        if _hidden():  # for the import statements inside its functions
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        with own_imports:
            super().exec_module(module)


def _import(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    if name in own_imports.real and "." not in name:
        return own_imports.real[name]
    if name in sys.modules and name.partition(".")[0] not in _hidden():
        return builtins.__import__(name, *args, **kwargs)
    with own_imports:
        return builtins.__import__(name, *args, **kwargs)


class _OwnImports:
    """The block in which hidden names mean the real modules. Needed where a library imports late.

    No thread waits for another to leave it, since that one may be waiting for a module's lock.
    """

    def __init__(self) -> None:
        self.real: dict[str, ModuleType] = {}  # kept here while the program has their names
        self._programs: dict[str, ModuleType] = {}  # the reverse
        self._folders: dict[str, str] = {}
        self._depth = 0
        self._lock = _thread.RLock()

    def __enter__(self) -> None:
        hidden = _hidden()
        with self._lock:
            self._depth += 1
            if hidden and not self._folders:
                self._folders = {n: at for n, at in hidden.items() if not _is_loaded(n, at)}
                if self._folders:
                    self._programs = self._take_out()
                    sys.modules.update(self._concerned(self.real))
                    sys.meta_path = [self, *sys.meta_path]  # an import may be iterating the list

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._folders and not self._depth:
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self.real |= self._take_out()
                sys.modules.update(self._programs)
                self._folders, self._programs = {}, {}
                for module in self.real.values():
                    if getattr(module, "__dict__", {}).get("sys") is sys:
                        vars(module)["sys"] = _SysWithRealModules()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None

    def _take_out(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self._concerned(sys.modules)}

    def _concerned(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        return {n: each for n, each in modules.copy().items() if n.split(".")[0] in self._folders}


own_imports = _OwnImports()


class _SysWithRealModules:
    """A library may look itself up by name, as psutil does for every file that it reads."""

    def __getattr__(self, name: str) -> Any:
        return sys.modules | own_imports.real if name == "modules" else getattr(sys, name)


def _hidden() -> dict[str, str]:
    """For each needed module that a file of the program's comes before, the real one's folder."""
    path = tuple(entry for entry in sys.path if type(entry) is str)
    if path not in _hidden_by_path:
        listings = [(folder, *_listing(folder)) for folder in path]
        homes = {name: folder for folder, installed, _ in listings[::-1] for name in installed}
        _hidden_by_path[path] = {
            name: homes[name]
            for folder, _, others in listings
            for name in others & homes.keys()
            if path.index(folder) < path.index(homes[name]) and _origin(name, folder)
        }
    return _hidden_by_path[path]


def _listing(folder: str) -> tuple[frozenset[str], frozenset[str]]:
    """The needed names in a folder: those that were installed there, and the others."""
    if folder not in _listings:
        try:
            files = os.listdir(folder or os.curdir)
        except (OSError, ValueError):
            files = []
        names = _NEEDED.intersection(file.partition(".")[0] for file in files)
        if folder == _STANDARD or os.path.basename(folder) in _LIBRARY_FOLDERS:
            installed = names
        else:  # as by ``pip install --target``
            has_packages = any(file.endswith(".dist-info") for file in files)
            installed = names & DEPENDENCIES if has_packages else frozenset()
        _listings[folder] = installed, names - installed
    return _listings[folder]


def _origin(name: str, folder: str) -> str | None:
    """None also for a bare folder such as ``code/``, which yields to any module further on."""
    return getattr(PathFinder.find_spec(name, [folder]), "origin", None)


def _is_loaded(name: str, folder: str) -> bool:
    """Whether the program has the real one too, from before its own folder was on the path."""
    origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
    return origin is not None and origin in ("frozen", _origin(name, folder))
