"""Seeing a program through its restarts, and saying what it could not say for itself."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from memguard.cli import supervisor
from memguard.cli.common import SETTINGS_FILE
from memguard.errors import LogError
from memguard.integrations.restart.point import Point, read_point
from memguard.records import Outcome
from memguard.reporting.console import say
from memguard.reporting.log.format import SUFFIX
from memguard.reporting.log.reader import has_living_author, load_report
from memguard.reporting.text import format_block

_KILLED = (-9, 128 + 9)  # by SIGKILL, directly or as a launcher passes it on
_WAIT_FOR_RANKS = 60  # seconds. Until they have ended they hold their memory
_WAIT_FOR_A_FIT = 30  # seconds, which most imports and set-ups take less than
_SOUGHT = "Lightning, Keras or Hugging Face fit, and no step of a torch optimizer"


def launch(command: list[str], environment: dict[str, str], folder: Path, *, enabled: bool) -> int:
    """Returns the status to exit with, unless it dies of the program's signal."""
    with _warning_if_idle(folder) if enabled else nullcontext():
        status, restarts = _run_to_the_end(command, environment, folder)
    if enabled:
        _explain(status, folder, has_restarted=restarts > 0)
    return supervisor.end_like(status)


def _run_to_the_end(
    command: list[str], environment: dict[str, str], folder: Path
) -> tuple[int, int]:
    """The last status, and how many restarts there were.

    A new restart point decides, and not status 75, which launchers of ranks do not pass on.
    """
    runner, restarts = supervisor.create(), 0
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


def _is_unused(folder: Path) -> bool:
    """Whether no log means no fit. It does not if the folder was lost, or takes no file."""
    try:
        is_whole = (folder / SETTINGS_FILE).exists() and os.access(folder, os.W_OK)
        return is_whole and not any(folder.glob(f"*{SUFFIX}"))
    except OSError:
        return False


@contextmanager
def _warning_if_idle(folder: Path) -> Iterator[None]:
    def look() -> None:
        if _is_unused(folder):
            say(format_block(f"nothing is guarded yet: no {_SOUGHT}, in {_WAIT_FOR_A_FIT} s"))

    timer = threading.Timer(_WAIT_FOR_A_FIT, look)
    timer.daemon = True
    if sys.platform == "win32":
        timer.start()
    else:  # a thread inherits the mask, and must take none of the signals that are passed on
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        timer.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        timer.cancel()


def _explain(status: int, folder: Path, *, has_restarted: bool) -> None:
    if status in _KILLED:
        say(format_block("the program was killed (SIGKILL), perhaps because memory ran out"))
    try:
        report = load_report(folder)
    except LogError:
        if (status == 0 or status in _KILLED) and _is_unused(folder):
            say(format_block(f"nothing was guarded: no {_SOUGHT}"))
        return
    died_with_findings = report.outcome == Outcome.KILLED and (report.findings or report.notes)
    if has_restarted or status in _KILLED or (status != 0 and died_with_findings):
        say(str(report))
