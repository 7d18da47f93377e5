"""Writing a process's log, so that the evidence is on disk before the kernel kills it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from memguard.durable import drafted
from memguard.records import Sample, Summary
from memguard.records.units import MIB
from memguard.reporting.log.codec import encode
from memguard.reporting.log.format import SUFFIX, VERSION, VERSION_KEY, Author, summary_changes

_APPENDED_BEFORE_COMPACTION = 2 * MIB

# A name stays its writer's, even while the file is gone.
_claims: weakref.WeakValueDictionary[Path, LogWriter] = weakref.WeakValueDictionary()


class LogWriter:
    """One bounded JSON Lines file in ``root/run_name``, created by the first write."""

    def __init__(self, root: Path, run_name: str, rank: int) -> None:
        self.folder = root / run_name
        self._rank = rank
        self._author = Author.current()
        self._path: Path | None = None
        self._last: Sample | None = None  # that is in the file
        self._written: Summary | None = None  # None: the file's end cannot be appended to
        self._appended = 0

    def write(self, samples: Iterable[Sample], summary: Summary) -> bool:
        """Bring the file up to all the samples so far, unbuffered. Says whether it had gone.

        After an ``OSError`` the file is still readable, and the next write makes up for the loss.
        """
        if os.getpid() != self._author.pid:
            return False
        samples = list(samples)
        new = list(takewhile(lambda sample: sample is not self._last, reversed(samples)))[::-1]
        is_thinned_away = self._last is not None and len(new) == len(samples)
        previous, self._written, is_gone = self._written, None, False
        if previous is None or is_thinned_away or self._appended > _APPENDED_BEFORE_COMPACTION:
            self._rewrite(samples, summary)
        else:
            try:
                self._append(_lines(new, summary_changes(previous, summary)))
            except FileNotFoundError:
                is_gone = True
                self._rewrite(samples, summary)
        self._written, self._last = summary, samples[-1] if samples else None
        return is_gone

    def _append(self, data: bytes) -> None:
        """An open file would hide its removal, and on NFS or Windows make that removal fail."""
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        descriptor = os.open(self._claim_path(), flags)
        try:
            self._appended += len(data)
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)

    def _rewrite(self, samples: Iterable[Sample], summary: Summary) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._claim_path()
        header = encode({VERSION_KEY: VERSION, "rank": self._rank, **vars(self._author)})
        with drafted(path, syncs=False) as draft:
            draft.write_bytes(f"{header}\n".encode() + _lines(samples, vars(summary)))
        self._appended = 0

    def _claim_path(self) -> Path:
        """A name of this writer's own: a process has one writer for each call site."""
        stem = f"rank{self._rank}-pid{self._author.pid}"
        numbers = count(1)
        while self._path is None:
            number = next(numbers)
            path = self.folder / f"{stem}{f'-{number}' if number > 1 else ''}{SUFFIX}"
            if path not in _claims:
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)
                    self._path, _claims[path] = path, self
        return self._path


def _lines(samples: Iterable[Sample], changes: dict[str, object]) -> bytes:
    entries: list[object] = [{"sample": sample} for sample in samples]
    if changes:
        entries.append({"summary": changes})
    return "".join(f"{encode(entry)}\n" for entry in entries).encode()
