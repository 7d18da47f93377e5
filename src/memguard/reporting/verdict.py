"""The one line that sums up a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from memguard.records import Finding, Outcome, Status, Summary
from memguard.records.units import counted, format_bytes, format_duration
from memguard.reporting.wording import name_ranks

DEATHS = (Outcome.OUT_OF_MEMORY, Outcome.KILLED)

ENDING = {
    Outcome.RUNNING: "the run is still going",
    Outcome.STOPPED: "memguard stopped the run",
    Outcome.RESTARTED: "memguard saved the run, to go on in a new process",
    Outcome.FAILED: "the run ended with an error",
    Outcome.OUT_OF_MEMORY: "the run ran out of memory",
    Outcome.KILLED: "the process was killed or crashed",
}


def verdict(findings: Iterable[Finding], outcome: Outcome, summaries: Sequence[Summary]) -> str:
    """``1 leak confirmed, 1 fixed in 12 epochs``, and how the run ended unless it finished."""
    if not summaries:
        return "nothing has been measured yet"
    if not any(summary.watched for summary in summaries) and outcome == Outcome.FINISHED:
        return "nothing was watched: there were no epochs and no steps"
    statuses = [finding.status for finding in findings]
    confirmed, fixed = statuses.count(Status.CONFIRMED), statuses.count(Status.FIXED)
    if confirmed:
        found = f"{counted(confirmed, 'leak')} confirmed" + (f" and {fixed} fixed" if fixed else "")
    elif fixed:
        found = f"{counted(fixed, 'leak')} fixed"
    else:
        found = ""
    ending = f"; {ENDING[outcome]}" if outcome in ENDING else ""
    extent = _extent(summaries) + _whose(summaries)
    if found:
        return f"{found}{extent}{ending}"
    if (gainer := max(summaries, key=_gained)).gains:
        parts = ", ".join(f"{format_bytes(gain.bytes)} {gain.place}" for gain in gainer.gains)
        extent = _extent(summaries if gainer.seconds is None else [gainer]) + (
            f" on rank {gainer.rank}" if gainer.ranks > 1 else ""
        )
        return f"memory grew {format_bytes(_gained(gainer))}{extent}: {parts}{ending}"
    return f"{_no_leak(statuses, outcome, summaries)}{extent}{ending}"


def of_fits(summaries: Sequence[Summary]) -> list[Summary]:
    """Without those of the program around them."""
    return [summary for summary in summaries if summary.seconds is None]


def _gained(summary: Summary) -> int:
    return sum(gain.bytes for gain in summary.gains)


def _whose(summaries: Sequence[Summary]) -> str:
    """A verdict speaks only for the ranks that were heard from."""
    ranks = sorted({summary.rank for summary in summaries})
    is_whole = len(ranks) >= max(summary.ranks for summary in summaries)
    return "" if is_whole else f" on {name_ranks(ranks)}"


def _no_leak(statuses: list[Status], outcome: Outcome, summaries: Sequence[Summary]) -> str:
    """The words "no leak found" mean that memory was watched, and gave no cause for doubt."""
    is_warned = any(summary.warned for summary in summaries)
    if Status.SUSPECTED not in statuses and is_warned and Status.SETTLED in statuses:
        return "no leak is still growing"
    is_unwatched = not any(summary.watched for summary in summaries)
    is_doubtful = Status.SUSPECTED in statuses or is_warned or is_unwatched or outcome in DEATHS
    if is_doubtful:
        return "no leak confirmed"
    is_too_short = all(summary.too_short for summary in of_fits(summaries) or summaries)
    return "too short to judge growth" if is_too_short else "no leak found"


def _extent(summaries: Sequence[Summary]) -> str:
    if not of_fits(summaries):
        return f" in {format_duration(max(summary.seconds or 0 for summary in summaries))}"
    summaries = of_fits(summaries)
    # Ranks run the same epochs side by side, so one rank's count is the run's.
    first = [summary for summary in summaries if summary.rank == summaries[0].rank]
    restarts = sum(summary.resumed_at is not None for summary in first)
    epochs, fits = sum(s.epochs for s in first), sum(s.fits for s in first) - restarts
    parts = [counted(epochs, "epoch")] if epochs else []
    if fits > 1:
        parts.append(counted(fits, "fit"))
    extent = f" in {' over '.join(parts)}" if parts else ""
    return extent + (f", with {counted(restarts, 'restart')}" if restarts and first[1:] else "")
