"""Writing a file or a folder so that a kill at any moment leaves it whole, or as it was."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

DRAFT = ".memguard-draft"  # ends the name of a folder that only a kill leaves behind


@contextmanager
def drafted(
    path: Path, *, shared: bool = False, publishes: bool = True, syncs: bool = True
) -> Iterator[Path]:
    """Yield a stand-in for ``path``. What is written there or beside it is synced and renamed.

    The stand-in has the same name, since writers choose their format by it. With ``shared`` all
    ranks get the same one; only one of them ``publishes``, and the block must wait for the others.
    Without ``syncs`` it is safe from a kill, but not from a crash of the machine.
    """
    drafts = path.with_name(f".{path.name[:100]}{'' if shared else os.urandom(4).hex()}{DRAFT}")
    drafts.mkdir(parents=True, exist_ok=True)
    try:
        yield drafts / path.name
        for draft in list(drafts.iterdir()) if publishes else ():
            if syncs:
                _sync_all(draft)
            final = path.with_name(draft.name)
            if draft.is_dir() and final.is_dir():  # a rename cannot replace it
                final.rename(drafts / os.urandom(4).hex())
            draft.replace(final)
        if syncs:
            _sync(path.parent)
    finally:
        if publishes:
            shutil.rmtree(drafts, ignore_errors=True)


def _sync_all(path: Path) -> None:
    for each in path.rglob("*") if path.is_dir() else ():
        _sync(each)
    _sync(path)


def _sync(path: Path) -> None:
    # Windows opens no folder, and some network file systems sync none.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
