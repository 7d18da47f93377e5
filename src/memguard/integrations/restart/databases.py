"""Step 4 for the SQLite files that a fit writes to, where no audit event shows what a set-up does.

Other processes may be writing to such a file too, so it is never put back. A copy from before the
set-up is kept if rows have gone since.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType

from memguard.durable import drafted
from memguard.imports import own_imports

_TABLES = "SELECT name FROM old.sqlite_master WHERE type = 'table' AND rootpage > 0"  # not virtual


def written_since(paths: Iterable[str], since: float) -> list[str]:
    """A commit may have got no further than the write-ahead log."""
    return [
        path
        for path in sorted(filter(os.path.isfile, paths))
        if any(os.path.isfile(p) and os.path.getmtime(p) >= since for p in (path, f"{path}-wal"))
    ]


def set_aside(paths: Iterable[str], folder: Path) -> None:
    """Before the set-up runs. A copy that is there is from a set-up that did not get to its end."""
    for path, kept in _copies(paths, folder):
        if os.path.isfile(path) and not kept.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
            sqlite = _sqlite()
            with drafted(kept) as draft, closing(sqlite.connect(path)) as database:
                database.execute("VACUUM INTO ?", [str(draft)])


def losses(paths: Iterable[str], folder: Path) -> list[str]:
    """Once the set-up has run. The other copies are removed."""
    found = []
    for path, kept in _copies(paths, folder):
        if kept.exists() and _still_has_all(path, kept):
            kept.unlink()
        elif kept.exists():
            found.append(f"the set-up may have removed rows from {path}; they are in {kept}")
    with suppress(OSError):
        folder.rmdir()
    return found


def _copies(paths: Iterable[str], folder: Path) -> Iterator[tuple[str, Path]]:
    return ((path, folder / f"{n}-{Path(path).name}") for n, path in enumerate(paths))


def _still_has_all(path: str, kept: Path) -> bool:
    sqlite = _sqlite()
    with suppress(sqlite.Error), closing(sqlite.connect(path)) as database:  # a table has gone
        database.execute("ATTACH ? AS old", [str(kept)])
        database.execute("BEGIN IMMEDIATE")  # fails beside an open transaction, which may delete
        names = (name.replace('"', '""') for (name,) in database.execute(_TABLES).fetchall())
        gone = (f'SELECT * FROM old."{name}" EXCEPT SELECT * FROM main."{name}"' for name in names)
        return not any(database.execute(query).fetchone() for query in gone)
    return False


def _sqlite() -> ModuleType:
    with own_imports:
        import sqlite3

    return sqlite3
