"""Seeing a program through its restarts, and saying what it could not say for itself."""

from __future__ import annotations

import os
import time
from pathlib import Path

from memguard.cli import epilogue, supervisor
from memguard.integrations.restart.point import Point, read_point
from memguard.reporting.console import say
from memguard.reporting.log.reader import has_living_author
from memguard.reporting.text import format_block

_WAIT_FOR_RANKS = 60  # seconds. Until they have ended they hold their memory


def launch(command: list[str], environment: dict[str, str], folder: Path, *, enabled: bool) -> int:
    """Returns the status to exit with, unless it dies of the program's signal."""
    runner = supervisor.create()
    status, restarts = _run_to_the_end(runner, command, environment, folder)
    if enabled:
        was_told = runner.was_told_to_end
        epilogue.close(status, folder, has_restarted=restarts > 0, was_told_to_end=was_told)
    return supervisor.end_like(status)


def _run_to_the_end(
    runner: supervisor.Supervisor, command: list[str], environment: dict[str, str], folder: Path
) -> tuple[int, int]:
    """The last status, and how many restarts there were.

    A new restart point decides, and not status 75, which launchers of ranks do not pass on.
    """
    restarts = 0
    while True:
        before = _point(folder)
        status = runner.run(command, environment)
        if status == 0 or runner.was_told_to_end or _point(folder) in (None, before):
            return status, restarts
        deadline = time.monotonic() + _WAIT_FOR_RANKS
        while has_living_author(folder) and time.monotonic() < deadline:
            time.sleep(0.1)
        restarts += 1
        say(format_block("starting the program again"))


def _point(folder: Path) -> Point | None:
    return read_point(folder) if os.path.isdir(folder) and os.access(folder, os.X_OK) else None
