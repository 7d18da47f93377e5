"""What the launcher says once the program has ended, for all its processes together."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from memguard.errors import LogError
from memguard.records import Outcome
from memguard.reporting.console import say, tell
from memguard.reporting.log.endings import note_exit, note_peak, note_signal
from memguard.reporting.log.reader import load_report

_KILLED = (-9, 128 + 9)  # by SIGKILL, directly or as a launcher passes it on


def close(status: int, folder: Path, *, has_restarted: bool, was_told_to_end: bool) -> None:
    with suppress(LogError, OSError):
        if status in _KILLED:
            note_peak(folder, _peak_of_children())
        elif status == 0:
            note_exit(folder)
        elif was_told_to_end:
            note_signal(folder)
    try:
        report = load_report(folder)
    except LogError:
        report = None
    if status in _KILLED and not (report and report.death):
        tell("the program was killed (SIGKILL), with no sign that memory ran out")
    if report is None:
        return
    has_news = bool(report.findings or report.notes or report.death)
    if has_restarted or status in _KILLED or (report.outcome == Outcome.KILLED and has_news):
        say(str(report))
    elif (status == 0 or has_news) and (closing := report.closing_outside_fits()):
        say(closing)


def _peak_of_children() -> int:
    """The kernel's own figure, which a kill does not cut short."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
