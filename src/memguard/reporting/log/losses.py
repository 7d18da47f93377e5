"""Saying once that the log's folder is gone or takes no writes, however many fits then try."""

from __future__ import annotations

import os
from pathlib import Path

from memguard.reporting import console
from memguard.reporting.log.folders import given_folder
from memguard.reporting.wording import printable, short_path

# What became of the run's folder when ``memguard run`` tried to make it.
FOLDER_STATE, MADE, REFUSED = "MEMGUARD_RUN_DIR_STATE", "made", "refused"

_told: set[Path] = set()  # folders of runs


def refusal(folder: Path, error: OSError) -> str:
    reason = error.strerror or type(error).__name__
    return f"writing the log failed in {short_path(folder)} ({reason}); the run goes on"


def tell_of_refusal(folder: Path, error: OSError) -> None:
    _tell(folder, refusal(folder, error))


def tell_of_removal(folder: Path) -> None:
    _tell(folder, f"the log in {short_path(folder)} was removed, and is written anew")


def was_made(folder: Path) -> bool:
    return _state(folder) == MADE


def _state(folder: Path) -> str | None:
    return os.environ.get(FOLDER_STATE) if folder == given_folder() else None


def _tell(folder: Path, words: str) -> None:
    if folder.parent not in _told and _state(folder) != REFUSED:
        _told.add(folder.parent)
        console.caution(f"memguard: {printable(words)}")
