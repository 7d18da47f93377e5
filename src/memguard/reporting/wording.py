"""Phrases about findings, shared by the console and the HTML page."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from memguard.records import (
    HOST,
    Death,
    Finding,
    FixResult,
    Forecast,
    Holder,
    Kind,
    Outcome,
    Peak,
    Phase,
    Status,
    Summary,
    paths,
)
from memguard.records.units import counted, format_bytes, format_duration

Row = tuple[str, str]

_DAY = 86400
_GRAVEST_FIRST = (Status.CONFIRMED, Status.FIXED, Status.SUSPECTED, Status.BOUNDED, Status.SETTLED)

DEATHS = (Outcome.OUT_OF_MEMORY, Outcome.KILLED)

_WHEN = {
    Phase.TRAIN: "during training",
    Phase.VALIDATION: "during validation",
    Phase.CHECKPOINT: "while saving a checkpoint",
    Phase.EPOCH_END: "at the end of the epoch",
    Phase.BETWEEN_FITS: "between fits",
    Phase.OUTSIDE: "outside any training loop",
}

SHARES = {
    "parameters": "parameters",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "other_tensors": "other tensors",
    "other_objects": "other objects",
    "workers": "workers",
    "allocator_cache": "allocator cache",
    "baseline": "libraries and unexplained",
}

_NO_HOLDER = {
    Kind.CYCLE_GARBAGE: "uncollected garbage",
    Kind.WORKER_GROWTH: "the loader workers' memory",
    Kind.NATIVE_GROWTH: "memory with no known holder",
    Kind.FRAGMENTATION: "memory that the allocator keeps unused",
    Kind.FIT_LEFTOVER: "memory left by earlier fits",
    Kind.RETRACING: "compiled code",
    Kind.BATCH_SPIKE: "one batch",
}

_ENDING = {
    Outcome.RUNNING: "the run is still going",
    Outcome.STOPPED: "memguard stopped the run",
    Outcome.RESTARTED: "memguard saved the run, to go on in a new process",
    Outcome.FAILED: "the run ended with an error",
    Outcome.OUT_OF_MEMORY: "the run ran out of memory",
    Outcome.KILLED: "the process was killed or crashed",
}


def when(seen: Finding | Peak | Death | Summary) -> str:
    return f"during {seen.task}" if seen.task else _WHEN[seen.phase]


def printable(text: str) -> str:
    """Escape whatever could move the cursor, change colours, reorder text or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def short_path(path: str | os.PathLike[str]) -> str:
    """A path as the user would type it from the working directory."""
    try:
        return os.fspath(path).removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # the working directory has been deleted
        return os.fspath(path)


def with_short_paths(text: str) -> str:
    """For advice that begins "at path:line, "."""
    return f"at {short_path(text[3:])}" if text.startswith("at ") else text


def line_of(location: str) -> str:
    return _in_cell(location) or short_path(location)


def name_ranks(ranks: Sequence[int]) -> str:
    """``rank 1``, ``ranks 0, 1``, ``ranks 0-63``."""
    if len(ranks) > 2 and all(b - a == 1 for a, b in pairwise(ranks)):
        return f"ranks {ranks[0]}-{ranks[-1]}"
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))}"


def holder_name(holder: Holder) -> str:
    """With its device and rank, unless those are the host and the first."""
    places = [] if holder.device in (HOST, "") else [holder.device]
    if holder.rank:
        places.append(f"rank {holder.rank}")
    return paths.readable(holder.path) + (f" ({', '.join(places)})" if places else "")


def peak_size(peak: Peak) -> str:
    return ("" if peak.exact else "at least ") + format_bytes(peak.bytes)


def is_leak(finding: Finding) -> bool:
    """Whether the evidence was ever enough; anything else is only a note."""
    return finding.status in (Status.CONFIRMED, Status.FIXED)


def gravity(finding: Finding) -> tuple[int, int, int]:
    """A sort key that puts the gravest first."""
    status = _GRAVEST_FIRST.index(finding.status)
    return status, -finding.growth_bytes, -finding.retained_bytes


def subject(finding: Finding) -> str:
    if finding.holder:
        return paths.readable(finding.holder)
    return _NO_HOLDER.get(finding.kind, "memory with no known holder")


def headline(finding: Finding, *, distributed: bool = False) -> str:
    """What is wrong, in words that stand alone. Rank 0 is named only in a distributed run."""
    ranks = finding.ranks or (finding.rank,)
    place = f" on {name_ranks(ranks)}" if distributed or ranks != (0,) else ""
    rate = f"{format_bytes(finding.growth_bytes)} per {finding.growth_per}"
    size = format_bytes(finding.retained_bytes)
    if finding.status == Status.SETTLED:
        claim = f"stopped growing at {size}"
    elif finding.status == Status.FIXED:
        claim = f"grew {rate}" if finding.growth_bytes > 0 else "wasted memory"
    elif finding.growth_bytes > 0:
        claim = f"grows {rate}"
    elif finding.kind == Kind.BATCH_SPIKE:
        claim = f"raises the peak by {size}"
    else:
        claim = f"{'keeps' if finding.holder else 'takes'} {size}"
    status = "" if finding.status == Status.CONFIRMED else f" ({finding.status})"
    return f"{subject(finding)} {claim}{place}{status}"


def details(finding: Finding) -> list[Row]:
    """The labelled lines below a headline."""
    size = f"{format_bytes(finding.retained_bytes)} on {finding.device} {finding.evidence}".strip()
    rows = [
        ("where", _where(finding)),
        ("held" if finding.status == Status.FIXED else "holds", size),
    ]
    if finding.bound:
        rows.append(("bound", short_path(finding.bound)))
    if finding.forecast and finding.status in (Status.CONFIRMED, Status.SUSPECTED):
        rows.append(("limit", _limit(finding.forecast, finding.growth_per)))
    if finding.help and finding.status not in (Status.SETTLED, Status.BOUNDED):
        rows.append(("help", finding.help))
    rows += [("fix", _fix(result)) for result in finding.fixes]
    if finding.status == Status.CONFIRMED:
        rows += [("fix", hint) for hint in finding.fix_hints]
        pattern = _quoted(finding.holder or finding.kind)
        rows.append(("ignore", f"if this is intended, set ignore=[{pattern}]"))
    return rows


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
    ending = f"; {_ENDING[outcome]}" if outcome in _ENDING else ""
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


def _where(finding: Finding) -> str:
    line = finding.location and line_of(finding.location)
    function = finding.function and f"in {finding.function}"
    is_needless = line and finding.phase == Phase.OUTSIDE
    return ", ".join(filter(None, (line, function, "" if is_needless else when(finding))))


def _in_cell(location: str) -> str | None:
    """``Cell In[3], line 2``, for as long as the shell that ran it is there to ask."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    path, _, line = location.rpartition(":")
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", lambda path: None)
    return f"{' '.join(name)}, line {line}" if (name := name_of(path)) else None


def _limit(forecast: Forecast, unit: str) -> str:
    limit = f"{format_bytes(forecast.limit.total)} ({forecast.limit.source})"
    if forecast.epoch is not None and forecast.epoch >= 2:
        progress = f"near epoch {_roughly(forecast.epoch)}"
    else:
        left = _roughly(forecast.left)
        progress = f"within one more {unit}" if left in ("0", "1") else f"after {left} more {unit}s"
    planned = forecast.planned_epochs
    end = f" at epoch {planned:,.0f}" if planned and planned >= 1 and planned % 1 < 0.01 else ""
    if forecast.before_end is False:
        ends = f", which ends{end}" if end else ""
        return f"{limit} is not reached in this run{ends}; a longer one would reach it {progress}"
    clock = f"in about {format_duration(forecast.seconds)}"
    if 120 <= forecast.seconds < 30 * _DAY:
        with suppress(OverflowError, OSError, ValueError):  # a log may say any time
            moment = time.localtime(forecast.made_at + forecast.seconds)
            clock += time.strftime(", at %H:%M on %b %d", moment)
    if unit == "second":
        return f"{limit} is reached {clock}, if this goes on"
    order = f" (before the run ends{end})" if forecast.before_end else ""
    clock += ", if the run lasts that long" * (forecast.before_end is None)
    return f"{limit} is reached {progress}{order}, {clock}"


def _roughly(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.0f}"


def _fix(result: FixResult) -> str:
    if not result.applied:
        return f"{result.name} declined: {result.note}"
    if result.freed_bytes <= 0:
        effect = "freed nothing"
    else:
        change = f"{format_bytes(result.bytes_before)} -> {format_bytes(result.bytes_after)}"
        rounds = f" in {result.times:,} rounds; in the last," if result.times > 1 else ","
        effect = f"freed {format_bytes(result.freed_bytes)}{rounds} {change}"
    return f"{result.name} {effect}" + (f": {result.note}" if result.note else "")


def _quoted(text: str) -> str:
    """A string literal that YAML and Python read alike, also once ``printable`` has escaped it."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
