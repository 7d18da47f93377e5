"""Step 1 of a restart: the set-up draws the same numbers in every process of one launch.

A process imports this as it starts, so it imports nothing that is slow or that the program may
want to configure first.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from memguard.integrations.restart import files
from memguard.integrations.restart.point import Point, state_folder
from memguard.measure.user_code import is_user_file
from memguard.reporting.log.folders import launched_ranks

SEED = "MEMGUARD_SEED"
_SEEDED = "MEMGUARD_SEEDED"  # the rank that has taken the seed. Its helpers must draw their own

_entropy: dict[str, random.Random] = {}  # by library, while the set-up lasts
_undo: list[Callable[[], object]] = []


def launch_variables(
    run: Path, point: Point | None, environment: Mapping[str, str]
) -> dict[str, str]:
    """For ``memguard run``: a new seed, unless the launch takes up a restart that had one."""
    seed = os.urandom(8).hex()
    if point:
        with suppress(OSError):
            seed = _seed_file(state_folder(run, point.number), launched_ranks()[0]).read_text()
    variables = {SEED: seed, _SEEDED: ""}
    if environment.get("PYTHONHASHSEED", "random") in ("random", ""):
        variables["PYTHONHASHSEED"] = str(int(seed, 16) % (2**32 - 1) + 1)
    return variables


def save_seed(folder: Path, rank: int) -> None:
    if SEED in os.environ:
        _seed_file(folder, rank).write_text(os.environ[SEED])


def _seed_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.seed"


def begin() -> Mapping[str, Callable[[ModuleType], None]]:
    """Called as a process starts. Returns what to call once each library has been imported."""
    rank = f"{launched_ranks()[0]} {'TORCHELASTIC_RUN_ID' in os.environ}"
    if os.environ.get(_SEEDED) == rank:
        return {}
    os.environ[_SEEDED] = rank
    for library in ("python", "numpy", "torch", "tensorflow"):
        _entropy[library] = random.Random(f"{os.environ[SEED]} {rank} {library}")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_entropy.clear)
    _seed_python()
    files.watch()
    return {
        **dict.fromkeys(files.NATIVE_WRITERS, lambda _: files.watch()),
        "numpy.random": _seed_numpy,
        "torch": _seed_torch,
        "tensorflow": _seed_tensorflow,
    }


def end() -> None:
    """The fit begins, and from here on a generator with no seed gets a truly new one."""
    _entropy.clear()
    while _undo:
        _undo.pop()()


def _replace(owner: object, name: str, stand_in: object) -> None:
    original = getattr(owner, name)
    setattr(owner, name, stand_in)
    _undo.append(lambda: setattr(owner, name, original))


def _seed_python() -> None:
    seed = random.Random.seed

    @wraps(seed)
    def seed_the_same(self: random.Random, a: Any = None, version: int = 2) -> None:
        caller: Any = sys._getframe(1)
        caller = caller.f_back if caller.f_globals is vars(random) else caller
        # A library's own generator names such things as temporary files, which must be new.
        if a is None and _entropy and is_user_file(caller.f_code.co_filename):
            a = _entropy["python"].getrandbits(128)
        seed(self, a, version)

    random.seed(_entropy["python"].getrandbits(128))
    _replace(random.Random, "seed", seed_the_same)


def _seed_numpy(module: ModuleType) -> None:
    """Every generator with no seed, such as that of ``default_rng()``, asks ``randbits``."""
    if _entropy and hasattr(module.bit_generator, "randbits"):
        system = random.SystemRandom()
        _replace(
            module.bit_generator,
            "randbits",
            lambda bits: _entropy.get("numpy", system).getrandbits(bits),
        )
    if _entropy:
        module.seed(_entropy["numpy"].getrandbits(32))


def _seed_torch(torch: ModuleType) -> None:
    files.watch()
    if _entropy:
        torch.manual_seed(_entropy["torch"].getrandbits(32))


def _seed_tensorflow(tf: ModuleType) -> None:
    """Only for the set-up: a seeded operator in the step would repeat its numbers on a restart."""

    def unseed() -> None:
        context = sys.modules["tensorflow.python.eager.context"]
        if context.global_seed() == seed:
            tf.random.set_seed(None)

    if _entropy:
        tf.random.set_seed(seed := _entropy["tensorflow"].getrandbits(31))
        _undo.append(unseed)
