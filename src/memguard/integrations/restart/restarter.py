"""When a fit may be restarted, and the order of the steps by which every framework does it."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from memguard.durable import drafted
from memguard.errors import RestartError
from memguard.guard import faults
from memguard.guard.monitor import Monitor
from memguard.integrations.restart import databases, files, outputs, replay
from memguard.integrations.restart import point as points
from memguard.integrations.restart.inventory import Scope
from memguard.integrations.restart.point import LAUNCHER, Point, command_digest, state_folder
from memguard.integrations.restart.program import Program, Restoration
from memguard.measure import random_streams
from memguard.records.redaction import redact
from memguard.reporting import console
from memguard.reporting.log.folders import DEFAULT_ROOT, RUN_DIR, given_folder, run_name, slurm_name

_EPOCHS_SHOWN = 12
_FEWEST_STEPS = 8  # in a process that ends no epoch. With fewer, the run would be all set-up
_CLOCK_TICK = 0.02  # seconds by which the time of a file may lag


class SaveError(Exception):
    """Its argument is why the state was not written. No rank has been left waiting."""


class Resumable(Protocol):
    """A framework's side of a restart, for one fit."""

    @property
    def progress(self) -> tuple[int, int]:
        """The epoch that a resume would go on with, and the steps taken if those are counted."""

    def scope(self) -> Scope: ...

    def settings(self) -> dict[str, object]:
        """What the fit starts from and the scope does not show, by the words for it."""

    def obstacle(self) -> str | None:
        """Why a resume is impossible, or would get no further than this process began."""

    def difference(self) -> str | None:
        """Why a resume from here would not be the same run."""

    def doubts(self) -> list[str]:
        """What memguard cannot check."""
        return []

    def save(self, folder: Path) -> object:
        """Write the checkpoint. Returns what else this rank wants back."""

    def read_ahead(self) -> object:
        """What a resume inside an epoch needs of the data to come. It may use the data up."""
        return None


@dataclass
class _Notes:
    """What one rank's process leaves for the next."""

    made: list[str] | None = None  # the paths that the first set-up created
    links: list[str] = field(default_factory=list)  # that later ones have in their place
    logs: dict[str, int] = field(default_factory=dict)  # their sizes
    left: list[str] = field(default_factory=list)  # see ``changes.Saved``
    largest: str = ""
    variables: dict[str, str | None] = field(default_factory=dict)  # that the fit set or unset


class Restarter:
    """One fit's restart, and the one that it resumes from, if any."""

    fits_ended = 0  # in this process
    has_resumed = False  # any of those, or this one

    def __init__(self, rank: int = 0, ranks: int = 1, drop: Sequence[str] = ()) -> None:
        self.point: Point | None = None
        self._rank, self.ranks, self._drop = rank, ranks, drop
        self._run = given_folder()
        self._is_foreign = self._had_no_room = False
        self._program: Program | None = None
        self._began, self._start = 0.0, (0, 0)
        self._notes = _Notes()
        self._doubts: list[str] = []
        self._remarks: list[str] = []

    def find_point(self, from_first_rank: Callable[[Any], Any] = lambda own: own) -> Point | None:
        """The first rank decides, since launchers give the others other arguments."""
        found = self._run and points.read_point(self._run) if self._rank == 0 else None
        is_ours = found and (found.command, found.ranks) == (command_digest(), self.ranks)
        if found and not is_ours:
            faults.warn(
                f"memguard: {self._run} holds a restart of another command or number of ranks, "
                "which is not this run; it is left alone"
            )
            files.protect(None, [])
        self._is_foreign = bool(found) and not is_ours
        point: Point | None = from_first_rank(found if is_ours and not self.obstacle() else None)
        self.point, self._doubts = point, list(point.doubts) if point else []
        return point

    @property
    def folder(self) -> Path:
        """Where the state of ``point`` is."""
        assert self._run
        assert self.point
        return state_folder(self._run, self.point.number)

    def begin(self, resumable: Resumable) -> Restoration | None:
        """The set-up is over. Returns what is to be put back, or raises if this is another run."""
        resumes = self.point is not None and not self.point.is_behind(resumable.progress)
        if self.point and not resumes:
            self.doubt("it went on from the program's own checkpoint, which was later")
        replay.end()
        self._start = self.point.progress if self.point and resumes else resumable.progress
        if self.point is None:
            if not self.obstacle():
                with faults.Faults().contain("noting how the fit starts", may_block=True):
                    self._program = Program(resumable.scope(), resumable.settings())
                    self._program.release()
            restoration = None
        else:
            restoration = self._take_up(resumable, self.point, resumes=resumes)
        files.journal.is_set_up, self._began = True, time.time() - _CLOCK_TICK
        return restoration

    def _take_up(self, resumable: Resumable, point: Point, *, resumes: bool) -> Restoration | None:
        stem, Restarter.has_resumed = self.folder / f"rank{self._rank}", True
        with self.refusing():
            scope = resumable.scope()  # which may make a logger's folder
            self._resume_files(stem, resumes=resumes)
            self._program = Program(scope, resumable.settings())
            restoration = self._program.resume(point, stem) if resumes else None
            self._program.release()
            _set_variables(self._notes.variables if resumes else {})
        return restoration

    def _resume_files(self, stem: Path, *, resumes: bool) -> None:
        assert self._run
        with suppress(FileNotFoundError):  # 0.2.0 wrote none
            self._notes = pickle.loads(stem.with_suffix(".notes").read_bytes())
        files.protect(self._run, [])
        self._notes.links += outputs.rejoin(self._notes.made or ())
        surplus = self._run / "past-the-restart" if stem.with_suffix(".taken").exists() else None
        self._remarks += outputs.resume(self._notes.logs if resumes else {}, surplus)
        if self.point and self._rank == 0:
            copies = points.databases_folder(self._run, self.point.number)
            for loss in databases.losses(self.point.databases, copies):
                self.doubt(loss)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Around whatever puts the saved state back."""
        try:
            yield
        except Exception as error:
            cause = None if isinstance(error, RestartError) else error
            reason = redact(repr(cause)) if cause else error
            raise RestartError(
                f"memguard: the run is not resumed: {reason}. Its state is kept, "
                f"and a launch with {RUN_DIR}={shlex.quote(str(self._run))} tries again"
            ) from cause

    def announce(self, monitor: Monitor | None) -> None:
        """The fit is about to train, from the point if there is one."""
        self._had_no_room = monitor is not None and monitor.headroom <= 0
        if not (self.point and monitor):
            return
        with suppress(OSError):
            (self.folder / f"rank{self._rank}.taken").touch()
        monitor.note_resumed()
        epochs = ", ".join(map(str, self.point.epochs[-_EPOCHS_SHOWN:]))
        latest = "most lately " * (self.point.number > _EPOCHS_SHOWN)
        left = [f"{name} began again empty, as it may" for name in self._notes.left]
        for remark in (f"restarted {latest}in epoch {epochs}", *left, *self._remarks):
            monitor.remark(remark)
        if self._rank == 0:
            console.tell(f"restart {self.point.number} resumed in epoch {self._start[0]}")

    def doubt(self, words: str) -> None:
        self._doubts = list(dict.fromkeys([*self._doubts, words]))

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

    def futility(self, resumable: Resumable) -> str | None:
        """Why new processes would get nowhere, or next to it."""
        (epoch, step), (first_epoch, first_step) = resumable.progress, self._start
        if self._had_no_room:
            words = "the process was over its limit before it trained, as a new one would be"
        elif epoch <= first_epoch and step < first_step + _FEWEST_STEPS:
            words = "the run has got next to no further since it began or resumed"
        else:
            return None
        if largest := self._notes.largest:
            words += f"; it brought along {largest}, which drop= would leave behind"
        return words

    def save(
        self, resumable: Resumable, monitor: Monitor | None, on_any_rank: Callable[[bool], bool]
    ) -> str:
        """Returns a remark on how the run goes on.

        Raises, on every rank, ``RestartError`` if the run could not go on as the same one, and
        ``SaveError`` if its state cannot be written.
        """
        run = self._run or (monitor and monitor.log_folder) or self._new_folder()
        number, is_first = self.point.number + 1 if self.point else 1, self._rank == 0
        together, states = partial(_together, on_any_rank), random_streams.capture()
        with together():
            if is_first:
                points.tidy(run, self.point)
        with ExitStack() as draft:
            with together():
                final = state_folder(run, number)
                folder = draft.enter_context(drafted(final, shared=True, publishes=is_first))
                folder.mkdir(mode=0o700, exist_ok=True)
                stem = folder / f"rank{self._rank}"
                replay.save_seed(folder, self._rank)
            # A rank that fails in here may have left the others in a collective of the framework's.
            theirs = together if self.ranks == 1 else nullcontext
            with theirs():
                _write(stem, ".pickle", (resumable.save(folder), states))
            with together():
                self._save_program(resumable, stem, run)
            with theirs():
                random_streams.restore(states)
                _write(stem, ".ahead", resumable.read_ahead())
            with together():
                draft.close()
        with together():
            point = self._next_point(resumable)
            if is_first:
                points.commit(run, point)
        files.protect(run, point.fitting)  # from the program's own clean-up, as it exits
        words = f"saved for restart {point.number}, in epoch {point.epoch}"
        if self._run:
            return words
        return f"{words}; to resume, run the script again with {RUN_DIR}={shlex.quote(str(run))}"

    def _next_point(self, resumable: Resumable) -> Point:
        assert self._program
        before = self.point or Point("", self.ranks, [], [], made=files.journal.made)
        epoch, step = resumable.progress
        written = databases.written_since(files.journal.databases, self._began)
        return replace(
            before,
            command=command_digest(),
            epochs=[*before.epochs, epoch],
            doubts=list(dict.fromkeys([*self._doubts, *resumable.doubts()])),
            step=step,
            databases=sorted({*before.databases, *written}),
            sources=before.sources | self._program.sources.digests,
            fitting=[*before.fitting, [self._began, time.time()]],
        )

    def _save_program(self, resumable: Resumable, stem: Path, run: Path) -> None:
        if self._program is None:
            raise RestartError("what the fit started from could not be read")
        saved = self._program.save(resumable.scope(), stem, self._drop)
        if difference := resumable.difference():
            raise RestartError(difference)
        for words in self._program.stranded.doubts():
            self.doubt(words)
        before = self._notes
        notes = _Notes(
            made=files.journal.made if before.made is None else before.made,
            links=before.links,
            logs=before.logs | outputs.log_sizes(self._began, run),
            left=list(dict.fromkeys([*before.left, *saved.left])),
            largest=saved.largest,
            variables=before.variables | _changed_variables(),
        )
        _write(stem, ".notes", notes)

    def likeness(self) -> str | None:
        """For a fit that has reached its end."""
        if doubts := "; ".join(self._doubts):
            return f"the weights may differ from an unbroken run's: {doubts}"
        return "it ends with the same weights as an unbroken run" if self.point else None

    def finish(self) -> None:
        """The fit has reached its end, so no later run may take it up."""
        outputs.unlink_at_exit(self._notes.links)
        if self._run and self.point and self._rank == 0:
            with suppress(OSError):
                points.discard(self._run)

    def _new_folder(self) -> Path:
        return Path(DEFAULT_ROOT, run_name(self._rank, self.ranks)).absolute()


def _changed_variables() -> dict[str, str | None]:
    """Not those that were only set to the same again, as all are after ``mock.patch.dict``."""
    now = {name: os.environ.get(name) for name in files.journal.variables}
    return {name: value for name, value in now.items() if value != files.journal.variables[name]}


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _write(stem: Path, suffix: str, value: object) -> None:
    stem.with_suffix(suffix).write_bytes(pickle.dumps(value))


@contextmanager
def _together(on_any_rank: Callable[[bool], bool]) -> Iterator[None]:
    """All ranks leave the block in the same way."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if on_any_rank(isinstance(failure, RestartError)):
        raise failure if isinstance(failure, RestartError) else RestartError("another rank cannot")
    if on_any_rank(failure is not None):
        raise SaveError(failure or OSError("another rank could not save"))
