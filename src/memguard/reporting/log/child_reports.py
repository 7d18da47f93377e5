"""How reports get from spawned or forked ranks back to the callback in their parent."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from memguard.errors import LogError
from memguard.records import Sample, Summary
from memguard.reporting.log.reader import read_run
from memguard.reporting.log.writer import LogWriter

_POINTER = "log_dir"


class ChildReports:
    """A private temporary folder, which exists only once a child has posted to it."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._name = f"{_process_folder(self._owner)}/{os.urandom(8).hex()}"

    def post(
        self, summarise: Callable[[], Summary], samples: Iterable[Sample], log_dir: Path | None
    ) -> None:
        """Leave a finished fit's report for the parent, if this process is the owner's child."""
        if os.getppid() != self._owner:
            return
        folder, summary = _folder(self._name), summarise()
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob(f"rank{summary.rank}-pid{os.getpid()}.*"):
            earlier.unlink()
        LogWriter(folder.parent, folder.name, summary.rank).write(samples, summary)
        if log_dir is not None:
            (folder / _POINTER).write_bytes(os.fsencode(log_dir))

    def collect(self) -> tuple[list[Summary], list[Sample], Path | None]:
        with suppress(LogError, OSError):
            if os.getpid() == self._owner and (folder := _folder(self._name)).exists():
                pointer = folder / _POINTER
                log_dir = Path(os.fsdecode(pointer.read_bytes())) if pointer.exists() else None
                return (*read_run(folder), log_dir)
        return [], [], None


@cache
def _process_folder(owner: int) -> str:
    """Removed at exit. In a finalizer, a signal handler's exception would be lost."""
    name = f"memguard-{os.urandom(12).hex()}"
    atexit.register(_remove, name, owner)
    return name


def _folder(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove(name: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            shutil.rmtree(_folder(name))
