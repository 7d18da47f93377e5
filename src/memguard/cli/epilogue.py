"""What the launcher says once the program has ended, for all its processes together."""

from __future__ import annotations

import signal
import sys
from contextlib import suppress
from pathlib import Path

from memguard.errors import LogError
from memguard.records import HOST, Outcome
from memguard.reporting.console import say, tell
from memguard.reporting.log.endings import note_exit, note_peak, note_signal
from memguard.reporting.log.reader import load_report
from memguard.reporting.report import Report

# By a signal, directly or as a launcher passes it on.
_KILLED = (-9, 128 + 9)
_CRASHED = (-signal.SIGSEGV, 128 + signal.SIGSEGV, -signal.SIGABRT, 128 + signal.SIGABRT)


def close(status: int, folder: Path, *, has_restarted: bool, was_told_to_end: bool) -> None:
    with suppress(LogError, OSError):
        if status in _KILLED + _CRASHED:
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
    may_have_been_refused = status in _CRASHED and not report.death and _has_an_rlimit(report)
    is_cut_short = report.outcome == Outcome.KILLED and (has_news or may_have_been_refused)
    if has_restarted or status in _KILLED or is_cut_short:
        say(str(report))
    elif (status == 0 or has_news) and (closing := report.closing_outside_fits()):
        say(closing)
    if may_have_been_refused:
        tell(
            "native code crashed, with no sign of why. It may when the rlimit refuses it memory: "
            "try a higher limit, or a smaller batch"
        )


def _has_an_rlimit(report: Report) -> bool:
    """No other limit refuses an allocation, which leaves no trace in the counters."""
    limits = (sample.memory[HOST].limit for sample in report.samples if HOST in sample.memory)
    return any(limit and limit.source == "rlimit" for limit in limits)


def _peak_of_children() -> int:
    """The kernel's own figure, which a kill does not cut short."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
