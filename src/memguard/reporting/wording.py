"""Phrases about findings, shared by the console and the HTML page."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from memguard.analysis.thresholds import STANDS_OUT
from memguard.records import (
    HOST,
    Death,
    Finding,
    FixResult,
    Forecast,
    Holder,
    Kind,
    Peak,
    Phase,
    Status,
    Summary,
    paths,
)
from memguard.records.units import format_bytes, format_duration

Row = tuple[str, str]

_DAY = 86400
_GRAVEST_FIRST = (Status.CONFIRMED, Status.FIXED, Status.SUSPECTED, Status.BOUNDED, Status.SETTLED)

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
    "outside_allocator": "outside the allocator",
    "allocator_cache": "allocator cache",
    "baseline": "libraries and unexplained",
}

_NO_HOLDER = {
    Kind.CYCLE_GARBAGE: "uncollected garbage",
    Kind.WORKER_GROWTH: "the loader workers' memory",
    Kind.FRAGMENTATION: "memory that the allocator keeps unused",
    Kind.FIT_LEFTOVER: "memory left by earlier fits",
    Kind.RETRACING: "compiled code",
    Kind.BATCH_SPIKE: "one batch",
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


def with_rank(words: str, rank: int) -> str:
    """The first rank goes without saying."""
    return f"{words} (rank {rank})" if rank else words


def kind_of(device: str) -> str:
    """``cuda`` for ``cuda:1``. Each rank has a card of its own, and a job may get any."""
    return device.partition(":")[0]


def sized(size: int, name: str) -> str:
    return f"{format_bytes(size):>10}  {name}"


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
        when_full = _limit(finding.forecast, finding.growth_per)
        rows.append(("limit", when_full + _faster_pace(finding, finding.forecast)))
    if finding.help and finding.status not in (Status.SETTLED, Status.BOUNDED):
        rows.append(("help", finding.help))
    rows += [("fix", _fix(result)) for result in finding.fixes]
    if finding.status == Status.CONFIRMED:
        rows += [("fix", hint) for hint in finding.fix_hints]
        pattern = _quoted(finding.holder or finding.kind)
        rows.append(("ignore", f"if this is intended, set ignore=[{pattern}]"))
    return rows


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


def _faster_pace(finding: Finding, forecast: Forecast) -> str:
    """A forecast goes by all that has lately risen under the limit, which may be far more."""
    pace = forecast.limit.headroom / forecast.left if forecast.left > 0 else 0
    if pace < STANDS_OUT * finding.growth_bytes or not pace:
        return ""
    return (
        f"; all under this limit lately grew {format_bytes(round(pace))} per {finding.growth_per}"
    )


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
