"""Telling the user's code from libraries."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, FunctionType, ModuleType
from typing import Any

from memguard.interpreter.introspect import (
    class_dict,
    class_module,
    class_package,
    instance_dict,
    is_a,
)

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
# What libraries generate lies outside their folders: Cython, torch.fx, Inductor and AutoGraph.
_GENERATED = re.compile(r"\.px[id]$|\.pyx$|^<eval_with_key>|\bc[a-z2-7]{51}\.py$|__autograph_gen")

# Code that calls or is called by training programs, and is never the program itself.
_TOOLS = frozenset(
    """
    _pytest accelerate click coverage debugpy flax hydra IPython ipykernel jax joblib jsonargparse
    keras keras_tuner lightning lightning_fabric lightning_utilities matplotlib memguard numpy
    optuna pandas pluggy pydevd pytest pytorch_lightning ray scipy sklearn tensorflow tf_keras
    timm torch torchmetrics torchvision tornado tqdm traitlets transformers wandb xdist execnet
    """.split()  # noqa: SIM905
)
_adopted: set[str] = set()


def adopt(cls: type) -> None:
    """Count the package that defines the model as the user's, even if it is installed."""
    package = class_package(cls)
    if package in _TOOLS or package in sys.stdlib_module_names:
        return
    file = instance_dict(sys.modules.get(package)).get("__file__")
    if type(file) is str and not is_user_file(file):
        _adopted.add(file.removesuffix("__init__.py"))
        is_user_file.cache_clear()


def adopted_packages() -> int:
    """How many there are. What is cached about the user's code holds until this changes."""
    return len(_adopted)


@lru_cache(maxsize=1024)
def is_user_file(path: str) -> bool:
    if path.startswith(tuple(_adopted)):
        return True
    if path.startswith((_OURS, _SCRIPTS, "<frozen", *_STANDARD)) or _GENERATED.search(path):
        return False
    return not any(folder in path for folder in _INSTALLED)


def is_our_file(path: str) -> bool:
    return path.startswith(_OURS)


def is_ours(cls: type) -> bool:
    return class_package(cls) == "memguard"


def user_frames(thread: int) -> list[FrameType]:
    """The frames of the user's code on a thread's stack, innermost first."""
    frames = []
    is_own = thread == threading.get_ident()
    frame = sys._getframe(1) if is_own else sys._current_frames().get(thread)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def methods(cls: type) -> Iterator[FunctionType]:
    return (member for member in list(class_dict(cls).values()) if type(member) is FunctionType)


def is_user_class(cls: type) -> bool:
    package = class_package(cls)
    if package in _TOOLS or package in sys.stdlib_module_names:
        return False
    file = instance_dict(sys.modules.get(class_module(cls))).get("__file__")
    if type(file) is str:
        return is_user_file(file)
    # A notebook, or a script that was run by path: only the code knows its origin.
    files = [method.__code__.co_filename for method in methods(cls)]
    return package == "__main__" or any(map(is_user_file, files))


def user_modules() -> list[ModuleType]:
    return [
        sys.modules[name]
        for name in _user_module_names(len(sys.modules), adopted_packages())
        if name in sys.modules
    ]


@lru_cache(maxsize=1)
def _user_module_names(*_version: int) -> list[str]:
    """Cached until more is imported: a process with a framework has thousands of modules."""
    names = []
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in _TOOLS and is_a(module, ModuleType):
            file: Any = instance_dict(module).get("__file__")
            if name == "__main__" or (type(file) is str and is_user_file(file)):
                names.append(name)
    return names
