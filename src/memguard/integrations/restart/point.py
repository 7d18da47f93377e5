"""The file in a run's folder that says which saved state is whole, and whose it is."""

from __future__ import annotations

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from memguard.errors import MemGuardError

EXIT_STATUS = 75  # EX_TEMPFAIL
LAUNCHER = "MEMGUARD_LAUNCHER"  # the pid of ``memguard run``

_FILE = "restart.json"
_STATE = "restart-"


@dataclass(frozen=True)
class Point:
    command: list[str]
    ranks: int
    epochs: list[int]  # for each restart so far, the one to go on with
    doubts: list[str]  # why the weights may differ from those of an unbroken run

    @property
    def number(self) -> int:
        return len(self.epochs)

    @property
    def epoch(self) -> int:
        return self.epochs[-1]


def state_folder(run: Path, number: int) -> Path:
    return run / f"{_STATE}{number}"


def read_point(run: Path) -> Point | None:
    try:
        return Point(**json.loads((run / _FILE).read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise MemGuardError(f"cannot resume from {run / _FILE}: {error}") from None


def commit(run: Path, point: Point) -> None:
    """Until the rename, a kill leaves the previous point and its state as they were."""
    draft = run / f"{_FILE}.tmp"
    draft.write_text(json.dumps(asdict(point)), encoding="utf-8")
    draft.replace(run / _FILE)
    shutil.rmtree(state_folder(run, point.number - 1), ignore_errors=True)


def discard(run: Path, point: Point) -> None:
    (run / _FILE).unlink(missing_ok=True)
    shutil.rmtree(state_folder(run, point.number), ignore_errors=True)
