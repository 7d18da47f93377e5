"""Plain text for the console. Every block starts with ``memguard:``, so logs can be grepped."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from memguard.records import (
    HOST,
    Breakdown,
    Death,
    Finding,
    Holder,
    Neighbour,
    Outcome,
    Peak,
    Sample,
    Status,
    Summary,
    Worker,
    paths,
)
from memguard.records.units import MIB, format_bytes
from memguard.reporting import deaths, wording
from memguard.reporting.verdict import verdict
from memguard.reporting.wording import Row, sized

_LARGEST_SHOWN = 5
_WHOSE = {"machine": "machine, all processes"}


def format_block(title: str, rows: Iterable[Row] = ()) -> str:
    lines = [f"memguard: {title}", *(f"  {label:<7} {text}" for label, text in rows)]
    return "\n".join(map(wording.printable, lines))


def format_finding(finding: Finding, *, distributed: bool = False) -> str:
    title = f"{finding.kind}: {wording.headline(finding, distributed=distributed)}"
    return format_block(title, wording.details(finding))


def format_closing(summary: Summary, log_dir: Path | None) -> str:
    """One line for a healthy run; otherwise a line more for each finding."""
    title = verdict(summary.findings, summary.outcome, [summary])
    leaks = [finding for finding in summary.findings if wording.is_leak(finding)]
    if not (leaks or summary.warned) and summary.outcome in (Outcome.FINISHED, Outcome.RUNNING):
        open_ = [f for f in summary.findings if f.status == Status.SUSPECTED]
        open_ = open_ or [f for f in summary.findings if f.status == Status.BOUNDED and f.holder]
        if open_ and not summary.gains:
            others = f" and {len(open_) - 1} more" if len(open_) > 1 else ""
            title += f"; {wording.headline(min(open_, key=wording.gravity))}{others}"
        return format_block(title)
    rows = [
        ("leak" if wording.is_leak(f) else "note", f"{f.kind}: {wording.headline(f)}")
        for f in sorted(summary.findings, key=wording.gravity)
    ]
    rows += [("note", remark) for remark in summary.remarks]
    return format_block(title, rows + log_rows(log_dir))


def format_death(death: Death) -> str:
    return format_block(deaths.title(death), deaths.rows(death))


def last_seen_rows(summary: Summary, samples: Sequence[Sample]) -> list[Row]:
    """Where a process that died had got to."""
    state = [wording.with_rank(f"seen {wording.when(summary)}", summary.rank)]
    if last := next((s for s in reversed(samples) if s.rank == summary.rank), None):
        state += [
            f"{device} at {format_bytes(limit.used)} of {format_bytes(limit.total)}"
            f" ({_WHOSE.get(limit.source, limit.source)})"
            for device, memory in last.memory.items()
            if (limit := memory.limit)
        ]
    return [("last", ", ".join(state))]


def breakdown_rows(breakdowns: Mapping[str, Breakdown]) -> list[Row]:
    return [("memory", f"{device}: {_shares(parts)}") for device, parts in breakdowns.items()]


def holder_rows(holders: Sequence[Holder], most: int, label: str = "holder") -> list[Row]:
    """The first ``most``, and the others in one line."""
    rows = [(label, sized(holder.bytes, wording.holder_name(holder))) for holder in holders[:most]]
    if rest := holders[most:]:
        rows.append((label, sized(sum(each.bytes for each in rest), f"{len(rest):,} more")))
    return rows


def largest_rows(holders: Sequence[Holder]) -> list[Row]:
    shown = [holder for holder in holders[:_LARGEST_SHOWN] if holder.bytes >= MIB]
    return holder_rows(shown, _LARGEST_SHOWN) + last_error_rows(shown)


def last_error_rows(holders: Sequence[Holder]) -> list[Row]:
    """No ``del`` reaches what an interactive shell keeps, nor does ``clear_frames``."""
    if not any(h.path.startswith(paths.LAST_ERROR) and h.bytes >= MIB for h in holders):
        return []
    advice = "the shell keeps an error's variables until the next one: run 1/0, then gc.collect()"
    return [("help", advice)]


def worker_rows(workers: Sequence[Worker]) -> list[Row]:
    holders = []
    for each in workers:
        name = f"process {each.pid}"
        if each.holder:
            name += f", with {format_bytes(each.holder_bytes)} in {paths.readable(each.holder)}"
        holders.append(Holder(name, each.bytes))
    return holder_rows(holders, _LARGEST_SHOWN, "worker")


def neighbour_rows(neighbours: Sequence[Neighbour]) -> list[Row]:
    holders = [Holder(f"process {each.pid}", each.bytes, each.device) for each in neighbours]
    return holder_rows(holders, _LARGEST_SHOWN, "beside")


def peak_rows(peaks: Iterable[Peak]) -> list[Row]:
    """A line for each device, from its highest phase down. Of several ranks, the highest counts."""
    places: dict[str, dict[str, str]] = {}
    for peak in sorted(peaks, key=lambda peak: -peak.bytes):
        words = f"{wording.peak_size(peak)} {wording.when(peak)}"
        places.setdefault(peak.device, {}).setdefault(wording.when(peak), words)
    devices = sorted(places, key=lambda device: (device != HOST, device))
    return [("peak", f"{device}: {', '.join(places[device].values())}") for device in devices]


def log_rows(log_dir: Path | None) -> list[Row]:
    return [("log", wording.short_path(log_dir))] if log_dir else []


def _shares(breakdown: Breakdown) -> str:
    sizes = ((label, getattr(breakdown, name)) for name, label in wording.SHARES.items())
    parts = ", ".join(f"{label} {format_bytes(size)}" for label, size in sizes if size)
    return format_bytes(breakdown.total) + (f" ({parts})" if parts else "")
