"""The file in a run's folder that says which saved state is whole, and whose it is."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from memguard.durable import drafted
from memguard.errors import RestartError

EXIT_STATUS = 75  # EX_TEMPFAIL
LAUNCHER = "MEMGUARD_LAUNCHER"  # the pid of ``memguard run``
DECLINED = "stopping and not restarting"  # begins a remark, by which the launcher knows

_FILE = "restart.json"
_STATE = "restart-"


@dataclass(frozen=True)
class Point:
    command: str  # a digest, since a command line may hold a token
    ranks: int
    epochs: list[int]  # for each restart so far, the one to go on with
    doubts: list[str]  # why the weights may differ from those of an unbroken run
    step: int = 0  # by the framework's count, where it can resume inside an epoch
    sources: dict[str, str] = field(default_factory=dict)  # the program's files, with digests
    fitting: list[list[float]] = field(default_factory=list)  # when each process began and saved
    made: list[str] = field(default_factory=list)  # the paths that the first set-up created
    databases: list[str] = field(default_factory=list)  # the SQLite files that a fit has written to

    @property
    def number(self) -> int:
        return len(self.epochs)

    @property
    def epoch(self) -> int:
        return self.epochs[-1]

    @property
    def progress(self) -> tuple[int, int]:
        return self.epoch, self.step

    def is_behind(self, progress: tuple[int, int]) -> bool:
        return progress[1] > self.step if self.step else progress[0] > self.epoch


def command_digest(words: list[str] | None = None) -> str:
    words = words or [os.path.basename(sys.argv[0]), *sys.argv[1:]]
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()


def state_folder(run: Path, number: int) -> Path:
    return run / f"{_STATE}{number}"


def databases_folder(run: Path, number: int) -> Path:
    return run / f"databases-before-restart-{number}"


def read_point(run: Path) -> Point | None:
    try:
        fields = json.loads((run / _FILE).read_bytes())
        if isinstance(fields["command"], list):  # as 0.2.0 wrote it
            fields |= {"command": command_digest(fields["command"]), "fitting": [[0, 0]]}
            fields["doubts"].append("memguard 0.2.0 saved none of the program's own state")
        return Point(**fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise RestartError(f"cannot resume from {run / _FILE}: {error}") from None


def commit(run: Path, point: Point) -> None:
    """Until the rename, a kill leaves the previous point and its state as they were."""
    with drafted(run / _FILE) as draft:
        draft.write_text(json.dumps(asdict(point)), encoding="utf-8")
    tidy(run, point)


def discard(run: Path) -> None:
    (run / _FILE).unlink(missing_ok=True)
    tidy(run, None)


def tidy(run: Path, point: Point | None) -> None:
    """Remove every state but the point's, with the drafts that a kill has left."""
    for folder in (*run.glob(f"{_STATE}[0-9]*"), *run.glob(".restart[-.]*")):
        if point is None or folder != state_folder(run, point.number):
            shutil.rmtree(folder, ignore_errors=True)
