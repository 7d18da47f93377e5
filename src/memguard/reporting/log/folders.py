"""The name of a run's folder, on which all ranks agree without talking to each other."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import time
from pathlib import Path

import psutil

DEFAULT_ROOT = "memguard_logs"
RUN_DIR = "MEMGUARD_RUN_DIR"  # always write, exactly there, and resume from a restart found there

_single_runs, _distributed_runs = itertools.count(1), itertools.count(1)


def given_folder() -> Path | None:
    return Path(folder).absolute() if (folder := os.environ.get(RUN_DIR)) else None


def run_name(rank: int, ranks: int) -> str:
    if ranks == 1:
        name, number = stamp(time.time(), os.getpid()), next(_single_runs)
    else:
        is_launched = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process()
        launcher = psutil.Process(os.getppid() if is_launched or rank else os.getpid())
        name = slurm_name() or stamp(launcher.create_time(), launcher.pid)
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


def stamp(moment: float, pid: int) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}-{pid}"
