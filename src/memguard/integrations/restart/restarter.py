"""When a fit may be restarted, and what every framework saves and resumes in the same way."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import shlex
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from memguard.guard import faults
from memguard.guard.monitor import Monitor
from memguard.integrations.restart.point import (
    LAUNCHER,
    Point,
    commit,
    discard,
    read_point,
    state_folder,
)
from memguard.measure import random_streams
from memguard.reporting import console, text
from memguard.reporting.log.folders import DEFAULT_ROOT, RUN_DIR, given_folder, run_name, slurm_name

_EPOCHS_SHOWN = 12


class Resumable(Protocol):
    """A framework's side of a restart, for one fit."""

    @property
    def epoch(self) -> int:
        """The one that a resume would go on with."""

    def obstacle(self) -> str | None:
        """Why a resume is impossible, or would get no further than this process began."""

    def doubts(self) -> list[str]:
        """Why the weights may differ from those of an unbroken run."""

    def save(self, folder: Path) -> object:
        """Write the checkpoint. Returns what else this rank wants back."""


class Restarter:
    """One fit's restart, and the one that it resumes from, if any."""

    fits_ended = 0  # in this process

    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        self.point: Point | None = None
        self._rank, self.ranks = rank, ranks
        self._run = given_folder()
        self._is_foreign = False

    def find_point(self, from_first_rank: Callable[[Any], Any] = lambda own: own) -> Point | None:
        """The first rank decides, since launchers give the others other arguments."""
        found = self._run and read_point(self._run) if self._rank == 0 else None
        is_ours = found and (found.command, found.ranks) == (_command(), self.ranks)
        if found and not is_ours:
            faults.warn(
                f"memguard: {self._run} holds a restart of `{shlex.join(found.command)}` on "
                f"{found.ranks} rank(s), which is not this run; it is left alone"
            )
        self._is_foreign = bool(found) and not is_ours
        point: Point | None = from_first_rank(found if is_ours and not self.obstacle() else None)
        self.point = point
        return point

    @property
    def folder(self) -> Path:
        """Where the state of ``point`` is."""
        assert self._run
        assert self.point
        return state_folder(self._run, self.point.number)

    def load(self) -> tuple[Any, Callable[[], None]]:
        """What ``Resumable.save`` returned, and a function that puts the random states back."""
        extras, states = pickle.loads((self.folder / f"rank{self._rank}.pickle").read_bytes())
        return extras, lambda: random_streams.restore(states)

    def announce(self, monitor: Monitor | None) -> None:
        if self.point and monitor:
            words = f"restart {self.point.number} resumed in epoch {self.point.epoch}"
            monitor.note_resumed()
            epochs = ", ".join(map(str, self.point.epochs[-_EPOCHS_SHOWN:]))
            latest = "most lately " * (self.point.number > _EPOCHS_SHOWN)
            monitor.remark(f"restarted {latest}in epoch {epochs}")
            monitor.remark(_likeness(self.point.doubts))
            if self._rank == 0:
                console.say(text.format_block(words))

    def obstacle(self) -> str | None:
        launcher = os.environ.get(LAUNCHER) if os.name == "posix" and self.ranks == 1 else None
        if Restarter.fits_ended:
            return "running the script again would repeat its earlier fits"
        if multiprocessing.parent_process() or launcher not in (None, str(os.getppid())):
            return "another process started this one, and running that again may repeat its work"
        if self.ranks == 1 and slurm_name():
            return "the tasks of this Slurm step train apart, and might resume each other's state"
        if threading.current_thread() is not threading.main_thread():
            return "the fit is not on the main thread"
        if not hasattr(sys.modules["__main__"], "__file__"):
            return "there is no script to run again"
        return "its folder holds another run's restart" if self._is_foreign else None

    def save(
        self,
        resumable: Resumable,
        monitor: Monitor | None,
        on_any_rank: Callable[[bool], bool],
        *,
        may_fail: bool,
    ) -> str:
        """Returns a remark on how the run goes on.

        With ``may_fail`` a failure reaches every rank. Without, the others may be in a collective.
        """
        states, before = random_streams.capture(), self.point
        run = self._run or (monitor and monitor.log_folder) or self._new_folder()
        doubts = list(dict.fromkeys([*(before.doubts if before else ()), *resumable.doubts()]))
        epochs = [*(before.epochs if before else ()), resumable.epoch]
        point = Point(_command(), self.ranks, epochs, doubts)
        folder, failure = state_folder(run, point.number), None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            extras = resumable.save(folder)
            (folder / f"rank{self._rank}.pickle").write_bytes(pickle.dumps((extras, states)))
        except Exception as error:
            if not may_fail:
                raise
            failure = error
        if on_any_rank(failure is not None):
            shutil.rmtree(folder, ignore_errors=True)  # a stop needs the room on the disk
            raise failure or OSError("another rank could not save")
        if self._rank == 0:
            commit(run, point)
        words = f"saved for restart {point.number}, in epoch {point.epoch}"
        if self._run:
            return words
        return f"{words}; to resume, run the script again with {RUN_DIR}={shlex.quote(str(run))}"

    def finish(self) -> None:
        """The fit has reached its end, so no later run may take it up."""
        if self._run and self.point and self._rank == 0:
            with suppress(OSError):
                discard(self._run, self.point)

    def _new_folder(self) -> Path:
        return Path(DEFAULT_ROOT, run_name(self._rank, self.ranks)).absolute()


def _command() -> list[str]:
    return [os.path.basename(sys.argv[0]), *sys.argv[1:]]


def _likeness(doubts: list[str]) -> str:
    if doubts:
        return f"the weights may differ from an unbroken run's: {'; '.join(doubts)}"
    return (
        "the weights should not differ from an unbroken run's, if no state of your own shapes them"
    )
