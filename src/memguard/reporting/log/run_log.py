"""A history's samples, and when and where they are written."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from memguard.config import Config
from memguard.errors import LogError
from memguard.interpreter import clocks
from memguard.records import Breakdown, Phase, Sample, Summary
from memguard.records.observations import Reading
from memguard.reporting.log import losses
from memguard.reporting.log.child_reports import ChildReports
from memguard.reporting.log.folders import DEFAULT_ROOT, given_folder, run_name
from memguard.reporting.log.format import Author
from memguard.reporting.log.reader import read_run
from memguard.reporting.log.writer import LogWriter
from memguard.reporting.series import SampleSeries

_SECONDS_BETWEEN_SAMPLES = 60  # inside a long phase in which nothing happens
_SECONDS_BETWEEN_TRIES = 10  # each writes the whole file
_CLOCK_SKEW = 2  # seconds. Two runs in one step of Slurm share a folder


class RunLog:
    def __init__(self, config: Config, rank: int, ranks: int) -> None:
        self.samples = SampleSeries()
        self.folder = given_folder()
        self.written = False
        self.child_reports: ChildReports | None = None
        self._always = config.log_dir != "auto" or self.folder is not None
        self._rank, self._ranks = rank, ranks
        self._writer: LogWriter | None = None
        self._pending: Sample | None = None
        self._last_time = 0.0
        self._retry_at: float | None = None  # after a failed write
        if self.folder is None and config.log_dir is not None:
            self.folder = Path(DEFAULT_ROOT if config.log_dir == "auto" else config.log_dir)
            self.folder /= run_name(rank, ranks)
            with suppress(OSError):  # the working directory is gone, as a write will find
                self.folder = self.folder.absolute()  # the program may change directory

    def add(self, reading: Reading, phase: Phase, fit: int, epoch: int, step: int) -> None:
        self._add_pending()
        self._pending = Sample(
            reading.time, phase, reading.memory, fit, epoch, step, rank=self._rank
        )

    def note_breakdown(self, breakdown: Mapping[str, Breakdown]) -> None:
        """Of the last sample."""
        self._pending = self._pending and replace(self._pending, breakdown=breakdown)

    def amend(self, reading: Reading, *, is_news: bool) -> bool:
        """Complete the last sample from its observation. Returns whether this one wants its own."""
        if self._pending and self._pending.time == reading.time:
            self._pending = replace(self._pending, workers=reading.workers)
            return False
        return is_news or reading.time - self._last_time >= _SECONDS_BETWEEN_SAMPLES

    def _add_pending(self) -> None:
        sample, self._pending = self._pending, None
        if sample is not None:
            self._last_time = sample.time
            self.samples.append(sample)

    def flush(self, summary: Callable[[], Summary], latest: Reading, *, eventful: bool) -> None:
        """Write, if the log has started or has reason to."""
        self._add_pending()
        if self._writer is None:
            if self.folder is None or not (self._always or eventful or _is_half_full(latest)):
                return
            self._writer = LogWriter(self.folder.parent, self.folder.name, self._rank)
        if self._retry_at is None or clocks.monotonic() >= self._retry_at:
            self._write(self._writer, summary())

    def _write(self, writer: LogWriter, summary: Summary) -> None:
        folder = writer.folder
        is_gone = not self.written and losses.was_made(folder) and not os.path.exists(folder)
        try:
            is_gone |= writer.write(self.samples, summary)
        except OSError as error:
            self.written, self._retry_at = False, clocks.monotonic() + _SECONDS_BETWEEN_TRIES
            losses.tell_of_refusal(folder, error)
        else:
            self.written, self._retry_at = True, None
            if is_gone:
                losses.tell_of_removal(folder)

    def close(self, summary: Callable[[], Summary]) -> None:
        """A fit has ended."""
        if self._writer is not None and self._retry_at is not None:
            self._write(self._writer, summary())
        if self.child_reports is not None:
            self.child_reports.post(summary, self.samples, self.folder if self.written else None)

    def read_others(self, *, earlier: bool) -> tuple[list[Summary], list[Sample]]:
        """The other ranks' logs, and with ``earlier`` those from before a restart."""
        if (self._ranks > 1 or earlier) and self.folder is not None:
            own = Author.current()
            since = 0 if earlier else own.started - _CLOCK_SKEW
            with suppress(LogError, OSError):  # none has had reason to write
                return read_run(self.folder, but=own, written_since=since)
        return [], []


def _is_half_full(reading: Reading) -> bool:
    """By this process's own use, where the limit is the machine that it shares with others."""
    return any(
        2 * (memory.resident if limit.source == "machine" else limit.used) >= limit.total
        for memory in reading.memory.values()
        if (limit := memory.limit)
    )
