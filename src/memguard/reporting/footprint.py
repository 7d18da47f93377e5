"""What a run needed on each device, in a form that a budget or another run can be held against."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from memguard.records import HOST, Breakdown, Peak, Phase, Sample
from memguard.records.units import MIB, format_bytes
from memguard.reporting import text, wording
from memguard.reporting.report import Report
from memguard.reporting.wording import kind_of

Place = tuple[str, int]  # a kind of device, and which of those that a rank uses

PASSING = "needed for a moment, or free for reuse"
_HOLDERS_SHOWN = 10


@dataclass(frozen=True)
class Footprint:
    """Of the rank that needed most there."""

    device: str
    rank: int
    peak: int
    when: str  # "during training"
    parts: dict[str, int]  # by name: the latest breakdown, and what the peak had on top of it

    @property
    def name(self) -> str:
        return wording.with_rank(self.device, self.rank)


def footprints(report: Report) -> dict[Place, Footprint]:
    """The host first. A job may get any card, so a device is known by its place in its rank."""
    highest: dict[int, dict[str, tuple[int, str]]] = defaultdict(dict)
    for rank, device, size, when in _levels(report):
        if size > highest[rank].get(device, (0,))[0]:
            highest[rank][device] = size, when
    found: dict[Place, Footprint] = {}
    for rank, devices in sorted(highest.items()):
        kinds = []
        for device in sorted(devices, key=lambda name: (name != HOST, len(name), name)):
            kinds.append(kind := kind_of(device))
            place, (size, when) = (kind, kinds.count(kind) - 1), devices[device]
            if place not in found or size > found[place].peak:
                parts = _parts(_breakdown(report, device, rank), size)
                found[place] = Footprint(device, rank, size, when, parts)
    return found


def format_excess(report: Report, over: Footprint, budget: int) -> str:
    title = (
        f"{over.name} peaked at {format_bytes(over.peak)} {over.when}, "
        f"{format_bytes(over.peak - budget)} above the budget of {format_bytes(budget)}"
    )
    kinds = ("", kind_of(over.device))
    holders = [h for h in report.holders if kind_of(h.device) in kinds and h.bytes >= MIB]
    parts = sorted(over.parts.items(), key=lambda part: -part[1])
    rows = [("part", wording.sized(size, name)) for name, size in parts if size >= MIB]
    return text.format_block(title, [*text.holder_rows(holders, _HOLDERS_SHOWN), *rows])


def _levels(report: Report) -> Iterator[tuple[int, str, int, str]]:
    """What a limit counts on the host, and what is in use on any other device."""
    tasks = {peak.phase: peak.task for peak in report.peaks}
    beside: Counter[tuple[int, Phase, str]] = Counter()  # the most that each phase has had
    for sample in report.samples:
        key, more = (sample.rank, sample.phase, HOST), _beside_resident(sample)
        beside[key] = max(beside[key], more)
        for device, memory in sample.memory.items():
            size = memory.resident + more if device == HOST else max(memory.in_use, memory.peak)
            peak = Peak(sample.phase, size, task=tasks.get(sample.phase, ""))
            yield sample.rank, device, size, wording.when(peak)
    for peak in report.peaks:
        size = peak.bytes + beside[peak.rank, peak.phase, peak.device]
        yield peak.rank, peak.device, size, wording.when(peak)


def _beside_resident(sample: Sample) -> int:
    """The workers' memory, and shared memory, which only a breakdown shows."""
    if HOST in sample.breakdown:
        return max(0, sample.breakdown[HOST].total - sample.memory[HOST].resident)
    return sample.workers or 0


def _breakdown(report: Report, device: str, rank: int) -> Breakdown | None:
    return report.breakdown.get(wording.with_rank(device, rank)) or report.breakdown.get(device)


def _parts(breakdown: Breakdown | None, peak: int) -> dict[str, int]:
    """What a step has freed may stay in the allocator's cache or not, so the two are one part."""
    if breakdown is None:
        return {}
    parts = {label: getattr(breakdown, name) for name, label in wording.SHARES.items()}
    del parts[wording.SHARES["allocator_cache"]]
    del parts[wording.SHARES["outside_allocator"]]  # a device's peak is the allocator's
    return parts | {PASSING: max(0, peak - sum(parts.values()))}
