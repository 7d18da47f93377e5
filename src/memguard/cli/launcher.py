"""Seeing a program through its restarts, and saying what it could not say for itself."""

from __future__ import annotations

import os
import shlex
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from memguard.cli import epilogue, supervisor
from memguard.errors import LogError
from memguard.integrations.restart import replay, sources
from memguard.integrations.restart.inputs import Inputs
from memguard.integrations.restart.point import DECLINED, Point, read_point
from memguard.records import Outcome
from memguard.reporting.console import tell
from memguard.reporting.log.folders import RUN_DIR
from memguard.reporting.log.reader import has_living_author, load_report

_UNFINISHED = 1  # the exit status, where the program's own is 0
_WAIT_FOR_RANKS = 60  # seconds. Until they have ended they hold their memory


def launch(
    command: list[str], environment: dict[str, str], folder: Path, *, enabled: bool, replays: bool
) -> int:
    """Returns the status to exit with, unless it dies of the program's signal."""
    runner, inputs = supervisor.create(), Inputs(command) if replays else None
    point = _point(folder)
    if inputs:
        seeds = replay.launch_variables(folder, point, environment)
        environment = environment | seeds | inputs.variables
    status, restarts = _run_to_the_end(runner, command, environment, folder, inputs)
    if enabled:
        was_told, has_restarted = runner.was_told_to_end, point is not None or restarts > 0
        epilogue.close(status, folder, has_restarted=has_restarted, was_told_to_end=was_told)
        if _is_unfinished(folder, has_restarted=restarts > 0):
            status = status or _UNFINISHED
    return supervisor.end_like(status)


def _run_to_the_end(
    runner: supervisor.Supervisor,
    command: list[str],
    environment: dict[str, str],
    folder: Path,
    inputs: Inputs | None,
) -> tuple[int, int]:
    """The last status, and how many restarts there were.

    A new restart point decides, and not the status: launchers of ranks do not pass 75 on, and a
    program may catch ``SystemExit``.
    """
    restarts = 0
    while True:
        before = _point(folder)
        with inputs.from_the_start() if inputs else nullcontext():
            status = runner.run(command, environment)
        point = _point(folder)
        if runner.was_told_to_end or not point or (before and point.progress <= before.progress):
            return status, restarts
        if edited := next(sources.edits(point.sources), None):
            tell(f"not starting the program again: {edited}")
            return status or _UNFINISHED, restarts + 1
        deadline = time.monotonic() + _WAIT_FOR_RANKS
        while has_living_author(folder) and time.monotonic() < deadline:
            time.sleep(0.1)
        restarts += 1
        tell("starting the program again")


def _is_unfinished(folder: Path, *, has_restarted: bool) -> bool:
    """Whether a fit that was to be restarted has not reached its end."""
    if has_restarted and _point(folder):
        again = f"{RUN_DIR}={shlex.quote(str(folder))}"
        tell(f"the run is unfinished; the same command resumes it, with {again}")
        return True
    with suppress(LogError):
        report = load_report(folder)
        is_declined = any(remark.startswith(DECLINED) for remark in report.remarks)
        return is_declined and report.outcome == Outcome.STOPPED
    return False


def _point(folder: Path) -> Point | None:
    return read_point(folder) if os.path.isdir(folder) and os.access(folder, os.X_OK) else None
