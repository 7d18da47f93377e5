"""The name of a run's folder, on which all ranks agree without waiting for each other."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

DEFAULT_ROOT = "memguard_logs"
RUN_DIR = "MEMGUARD_RUN_DIR"  # always write, exactly there, and resume from a restart found there

_single_runs, _distributed_runs = itertools.count(1), itertools.count(1)


def given_folder() -> Path | None:
    return Path(folder).absolute() if (folder := os.environ.get(RUN_DIR)) else None


def launched_ranks() -> tuple[int, int]:
    """This process's rank, and how many there are, before any process group is made."""
    rank = _first_number("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return rank, max(rank + 1, _first_number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def _first_number(*variables: str) -> int:
    values = (os.environ.get(variable, "") for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)


def run_name(rank: int, ranks: int) -> str:
    if ranks == 1:
        name, number = stamp(time.time(), os.getpid()), next(_single_runs)
    else:
        is_launched = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process()
        launcher = psutil.Process(os.getppid() if is_launched or rank else os.getpid())
        own = stamp(launcher.create_time(), launcher.pid)
        name = slurm_name() or _first_proposal(own) or _rendezvous_name() or own
        number = next(_distributed_runs)
    return name if number == 1 else f"{name}-{number}"


def slurm_name() -> str | None:
    """For a step of several tasks. One with a single task may be a shell, which has many runs."""
    step, tasks = os.environ.get("SLURM_STEP_ID"), os.environ.get("SLURM_STEP_NUM_TASKS")
    if step is None or (tasks or os.environ.get("SLURM_NTASKS")) in (None, "1"):
        return None
    name = f"slurm-{os.environ.get('SLURM_JOB_ID', '')}-{step}"
    requeues = os.environ.get("SLURM_RESTART_COUNT", "0")  # both ids repeat after one
    return name if requeues == "0" else f"{name}-requeue{requeues}"


def _first_proposal(name: str) -> str | None:
    """Each node has its own launcher, but all share the store of torch's process group."""
    groups: Any = sys.modules.get("torch.distributed.distributed_c10d")
    with suppress(AttributeError, RuntimeError, ValueError):  # there is no group
        first: bytes = groups._get_default_store().compare_set("memguard/run", "", name)
        return first.decode()
    return None


def _rendezvous_name() -> str | None:
    """For torchrun on several nodes. Not first choice, since a later launch may repeat it."""
    run, get = os.environ.get("TORCHELASTIC_RUN_ID"), os.environ.get
    if run is None or get("LOCAL_WORLD_SIZE", "") == get("WORLD_SIZE"):
        return None
    meeting = os.fsencode(f"{run} {get('MASTER_ADDR')} {get('MASTER_PORT')}")
    return f"torchrun-{zlib.crc32(meeting):08x}"


def stamp(moment: float, pid: int) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}-{pid}"
