"""Step 4 for the program's own SQLite files, whose writes no audit event shows.

Others may be using such a file too. So it is copied through SQLite, under its locks, and put back
only if the set-up has lost something.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from memguard.durable import drafted
from memguard.errors import RestartError
from memguard.imports import own_imports

_LOCKED = 5, 6  # SQLITE_BUSY and SQLITE_LOCKED, which Python 3.10 does not name
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"  # no virtual one


def set_aside(paths: Iterable[str], folder: Path) -> None:
    """Before the set-up runs. A copy that is there is from a set-up that did not get to its end."""
    for path in paths:
        if Path(path).is_file() and not (kept := _kept_at(path, folder)).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with drafted(kept) as draft:
                _copy(path, draft)


def put_back(paths: Iterable[str], folder: Path) -> None:
    for path in paths:
        if (kept := _kept_at(path, folder)).exists():
            now = _rows(path)
            if any(now.get(table, -1) < rows for table, rows in _rows(kept).items()):
                _copy(kept, path)
            kept.unlink()
    with suppress(OSError):
        folder.rmdir()


def _kept_at(path: str, folder: Path) -> Path:
    return folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}-{Path(path).name}"


def _copy(source: str | Path, target: str | Path) -> None:
    with _opened(source) as old, _opened(target) as new:
        old.backup(new, progress=partial(_give_up_if_locked, target))


def _give_up_if_locked(target: str | Path, status: int, *_pages: int) -> None:
    """Or SQLite would wait without end, for a transaction that the set-up has left open."""
    if status in _LOCKED:
        raise RestartError(f"{Path(target).name} is locked by changes that are not committed")


def _rows(path: str | Path) -> dict[str, int]:
    with _opened(path) as database:
        names = database.execute(_TABLES).fetchall()
        quoted = (name.replace('"', '""') for (name,) in names)
        return {n: database.execute(f'SELECT count(*) FROM "{n}"').fetchone()[0] for n in quoted}


def _opened(path: str | Path) -> closing[Any]:
    with own_imports:
        import sqlite3

    return closing(sqlite3.connect(path))
