"""Reading logs, also of runs that were killed or are still going."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from memguard.errors import LogError
from memguard.records import Outcome, Sample, Summary
from memguard.reporting.deaths import of_a_kill
from memguard.reporting.log.codec import decode, parse
from memguard.reporting.log.format import (
    SUFFIX,
    VERSION,
    VERSION_KEY,
    Author,
    apply_changes,
    migrate,
)
from memguard.reporting.report import Report

_LONGEST_HEADER = 4096
_DAMAGE = (TypeError, ValueError, RecursionError)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read the report of a finished, killed or running run.

    Args:
        path: A run's folder, a folder of runs (the newest is read), or one process's file.

    Raises:
        LogError: There is no log, or it is foreign, damaged or from a newer release.
    """
    files = _find_files(Path(path))
    return Report.merge(*_read_files(files), log_dir=files[0].parent)


def read_run(
    path: str | os.PathLike[str], *, but: Author | None = None, written_since: float = 0
) -> tuple[list[Summary], list[Sample]]:
    """The latest summary in each of a run's files, and all their samples."""
    files = [file for file in _find_files(Path(path)) if file.stat().st_mtime >= written_since]
    return _read_files([file for file in files if but is None or not but.is_same(_author(file))])


def has_living_author(folder: Path) -> bool:
    """Whether a process of this host that wrote there is still running."""
    try:
        return any(each.is_local and not each.is_gone() for each in map(_author, logs_in(folder)))
    except (LogError, OSError):
        return False


def _author(path: Path) -> Author:
    with path.open("rb") as file:
        return _read_header(path, file.readline(_LONGEST_HEADER))[0]


def _find_files(path: Path) -> list[Path]:
    try:
        if path.is_file():
            return [path]
        if not path.exists():
            raise LogError(f"no log at {path}: no such file or folder")
        if files := logs_in(path):
            return files
        if runs := [files for folder in path.iterdir() if (files := logs_in(folder))]:
            return max(runs, key=lambda files: (files[-1].stat().st_mtime_ns, files[-1]))
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror}") from None
    raise LogError(f"no memguard log in {path}")


def logs_in(folder: Path) -> list[Path]:
    """Oldest first. An empty file is a name that its writer has claimed and not yet filled."""
    files = [f for f in folder.glob(f"rank*-pid*{SUFFIX}") if f.is_file() and f.stat().st_size]
    return sorted(files, key=lambda file: (file.stat().st_mtime_ns, file))


def _read_files(files: list[Path]) -> tuple[list[Summary], list[Sample]]:
    summaries, samples = [], []
    for file in files:
        try:
            summary, own_samples = _read_file(file)
        except OSError as error:
            raise LogError(f"cannot read {file}: {error.strerror}") from None
        summaries.append(summary)
        samples += own_samples
    return sorted(summaries, key=lambda summary: summary.rank), samples


def _read_file(path: Path) -> tuple[Summary, list[Sample]]:
    with path.open("rb") as file:
        author, rank = _read_header(path, file.readline(_LONGEST_HEADER))
        # Asked first: a process that finishes during the read must not be taken for killed.
        gone = author.is_gone()
        fields: dict[str, Any] = {"rank": rank}
        samples = []
        number = 1
        try:
            for line in file:
                number += 1
                if not line.endswith(b"\n"):
                    break
                entry = dict(parse(line))
                if "sample" in entry:
                    samples.append(decode(Sample, entry["sample"]))
                if "summary" in entry:
                    fields = apply_changes(fields, entry["summary"])
            summary = decode(Summary, migrate(fields))
        except _DAMAGE as error:
            raise LogError(f"{path} is damaged at or before line {number}: {error}") from None
    if gone and summary.outcome == Outcome.RUNNING:
        summary = replace(summary, outcome=Outcome.KILLED, death=of_a_kill(summary, samples))
    return summary, samples


def _read_header(path: Path, line: bytes) -> tuple[Author, int]:
    try:
        header = parse(line)
        version = header[VERSION_KEY]
        if version > VERSION:
            raise LogError(
                f"{path} has log format {version}, and this release reads up to {VERSION}:"
                " read it with the newer memguard that wrote it"
            )
        return decode(Author, header), decode(int, header["rank"])
    except (*_DAMAGE, KeyError):
        raise LogError(f"{path} is not a memguard log") from None
