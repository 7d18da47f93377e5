"""Adding what only its launcher knows to the log of a process that could not close it."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from memguard.records import HOST, Outcome, Sample, Summary
from memguard.reporting.log.codec import encode
from memguard.reporting.log.reader import logs_in, read_run


def note_exit(folder: Path) -> None:
    """The program has succeeded, though a process skipped its exit handlers or was ended by it."""
    for path, summary, _ in _unclosed(folder):
        if summary.seconds is not None and summary.death is None:
            _append(path, {"summary": {"outcome": Outcome.FINISHED}})


def note_signal(folder: Path) -> None:
    """The program was told to end. An outcome that a log states is not taken for a death."""
    for path, *_ in _unclosed(folder):
        _append(path, {"summary": {"outcome": Outcome.KILLED}})


def note_peak(folder: Path, peak: int) -> None:
    """The largest process had got this far, however old its last reading is."""
    lasts = [(path, each[-1]) for path, _, each in _unclosed(folder) if each]
    if not lasts:
        return
    path, sample = max(lasts, key=lambda last: last[1].memory[HOST].peak)
    memory = sample.memory[HOST]
    if memory.limit and (rise := peak - memory.peak) > 0:
        limit = replace(memory.limit, used=memory.limit.used + rise)
        memory = replace(memory, resident=memory.resident + rise, peak=peak, limit=limit)
        last = replace(
            sample, time=time.time(), memory={**sample.memory, HOST: memory}, breakdown={}
        )
        _append(path, {"sample": last})


def _unclosed(folder: Path) -> list[tuple[Path, Summary, list[Sample]]]:
    logs = ((path, *read_run(path)) for path in logs_in(folder))
    return [(path, s[0], samples) for path, s, samples in logs if s[0].outcome == Outcome.KILLED]


def _append(path: Path, entry: object) -> None:
    """In place of any line that was cut short."""
    whole = path.read_bytes().rfind(b"\n") + 1
    with path.open("r+b") as file:
        file.truncate(file.seek(whole))
        file.write(f"{encode(entry)}\n".encode())
