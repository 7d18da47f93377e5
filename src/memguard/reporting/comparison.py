"""Two runs side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from memguard.errors import LogError
from memguard.records import HOST, Holder, Phase, Status, paths
from memguard.records.units import MIB, counted, format_bytes
from memguard.reporting import text, wording
from memguard.reporting.footprint import PASSING, Footprint, Place, footprints
from memguard.reporting.overview import MOST_HOLDERS
from memguard.reporting.report import Report
from memguard.reporting.verdict import ENDING
from memguard.reporting.wording import kind_of

# Resident memory moves with the heap's layout. Over five runs of one small CNN, the peak's range
# was a tenth of what the peak had above the bytes in use.
_HOST_NOISE, _NOISE_PER_PASSING_BYTE = 8 * MIB, 1 / 5
_UNSTEADY = PASSING, wording.SHARES["workers"]  # which are read at any point of a batch
_SIZING_ERROR = 0.02  # of a holder or a rate: large containers are sampled
_SHOWN = 10


@dataclass(frozen=True)
class Change:
    path: str  # of a holder, or the name of a part or a device
    device: str
    before_bytes: int
    after_bytes: int
    differs: bool  # by more than two runs of one program do

    @property
    def rise(self) -> int:
        return self.after_bytes - self.before_bytes


@dataclass(frozen=True)
class Comparison:
    """Each list has the largest change first."""

    peaks: list[Change]
    growth: list[Change]  # the rate of each leak or suspect, whose path ends with the unit
    holders: list[Change]
    parts: list[Change]
    remarks: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def format(self, title: str | None = None) -> str:
        rows = [("peak", _side_by_side(peak, peak.path)) for peak in self.peaks]
        lists = {"grows": self.growth, "holder": self.holders, "part": self.parts}
        for label, changes in lists.items():
            differing = [change for change in changes if change.differs]
            rows += [(label, _side_by_side(change, _name(change))) for change in differing[:_SHOWN]]
            if rest := differing[_SHOWN:]:
                rows.append((label, f"and {len(rest)} more"))
        header = ("", f"{'before':>10}  {'after':>10}  {'change':>11}")
        notes = [("note", remark) for remark in self.remarks]
        return text.format_block(title or self._verdict(), [header, *rows, *notes])

    def _verdict(self) -> str:
        if peak := next((peak for peak in self.peaks if peak.differs), None):
            return describe(peak)
        if any(change.differs for change in (*self.growth, *self.holders, *self.parts)):
            return "the peaks are equal, but not what holds or gains memory"
        return "the two runs are equal in memory"


def describe(peak: Change) -> str:
    size, share = format_bytes(abs(peak.rise)), abs(peak.rise) / peak.before_bytes
    return f"the peak on {peak.path} {'rose' if peak.rise > 0 else 'fell'} by {size} ({share:.1%})"


def why_unfinished(report: Report) -> str | None:
    """Its peak may have been yet to come."""
    return ENDING.get(report.outcome, None if report.samples else "the run logged no memory")


def compare(before: Report, after: Report) -> Comparison:
    """Raises ``LogError`` for runs whose figures do not mean the same."""
    for report in (before, after):
        if reason := why_unfinished(report):
            raise LogError(f"cannot compare {report.log_dir}: {reason}")
    by_samples = not (before.peaks and after.peaks)
    then, now = footprints(_as_far_as(before, after)), footprints(_as_far_as(after, before))
    for describing in (_ranks(before), _ranks(after)), (_devices(then), _devices(now)):
        if describing[0] != describing[1]:
            raise LogError("cannot compare a run {} with one {}".format(*describing))
    peaks = [_peak(then[place], now[place]) for place in now]
    parts = [part for place in now for part in _parts(then[place], now[place])]
    holders = list(_holders(before, after))
    if not any(peak.differs for peak in peaks):
        unseen = _unseen(before, then), _unseen(after, now)
        holders, parts = ([_unless_unseen(c, *unseen) for c in each] for each in (holders, parts))
    remarks = ["one log has no peaks, so both runs are judged by their samples"] * by_samples
    if len(set(epochs := (_epochs(before), _epochs(after)))) > 1:
        remarks.append("the runs differ in length: {} and {} epochs".format(*epochs))
    lists = peaks, _growth(before, after), holders, parts
    peaks, growth, holders, parts = (sorted(each, key=lambda c: -abs(c.rise)) for each in lists)
    return Comparison(peaks, growth, holders, parts, remarks)


def _as_far_as(report: Report, other: Report) -> Report:
    """Without what the other's release did not log: peaks, or a sample's breakdown."""
    if not any(sample.breakdown for sample in other.samples):
        report = replace(report, samples=[replace(s, breakdown={}) for s in report.samples])
    return report if other.peaks else replace(report, peaks=[])


def _unseen(report: Report, places: dict[Place, Footprint]) -> int:
    """What the host's peak had beyond the walk. Outside a fit, a walk may come at any moment."""
    has_fits = any(sample.phase != Phase.OUTSIDE for sample in report.samples)
    host = places.get((HOST, 0))
    return 0 if has_fits or host is None else host.parts.get(PASSING, host.peak)


def _unless_unseen(change: Change, before: int, after: int) -> Change:
    """The run with less may have had as much, and been walked at another moment."""
    room = max(before, after) if change.path == PASSING else before if change.rise > 0 else after
    is_doubtful = room and change.device == HOST and abs(change.rise) <= room + _HOST_NOISE
    return replace(change, differs=False) if is_doubtful else change


def _noise(before: Footprint, after: Footprint) -> float:
    """A device's allocator counts exactly."""
    passing = min(sum(each.parts.get(name, 0) for name in _UNSTEADY) for each in (before, after))
    return max(_HOST_NOISE, _NOISE_PER_PASSING_BYTE * passing) if after.device == HOST else 0


def _peak(before: Footprint, after: Footprint) -> Change:
    differs = abs(after.peak - before.peak) > _noise(before, after)
    return Change(after.name, after.device, before.peak, after.peak, differs)


def _parts(before: Footprint, after: Footprint) -> Iterator[Change]:
    for name in filter(before.parts.__contains__, after.parts):
        then, now = before.parts[name], after.parts[name]
        is_counted = name in (*_UNSTEADY, wording.SHARES["baseline"])  # and not sized by a walk
        noise = _noise(before, after) if is_counted else _SIZING_ERROR * then
        yield Change(name, after.device, then, now, abs(now - then) > max(MIB, noise))


def _paired(
    before: Counter[tuple[str, str]], after: Counter[tuple[str, str]], least: int
) -> Iterator[Change]:
    for key in sorted({*before, *after}):
        then, now = before[key], after[key]
        yield Change(*key, then, now, abs(now - then) > max(least, _SIZING_ERROR * then))


def _holders(*reports: Report) -> Iterable[Change]:
    # Format 1 may not say where a holder is.
    has_devices = all(holder.device for report in reports for holder in report.holders)
    sizes: list[Counter[tuple[str, str]]] = [Counter(), Counter()]
    for report, by_name in zip(reports, sizes, strict=True):
        for holder in report.holders:
            by_name[holder.path, kind_of(holder.device) if has_devices else ""] += holder.bytes
    # A log lists the largest only. One that is missing from a full list may have been as large.
    cuts = [min(each.values()) if len(each) >= MOST_HOLDERS else 0 for each in sizes]
    for change in _paired(sizes[0], sizes[1], MIB):
        cut = cuts[0] if not change.before_bytes else cuts[1] if not change.after_bytes else 0
        if not cut or abs(change.rise) > (1 + _SIZING_ERROR) * cut:
            yield change


def _growth(*reports: Report) -> Iterable[Change]:
    rates: list[Counter[tuple[str, str]]] = [Counter(), Counter()]
    for report, by_name in zip(reports, rates, strict=True):
        suspects = [
            note for note in report.notes if note.status == Status.SUSPECTED and note.holder
        ]
        for each in filter(lambda finding: finding.growth_bytes, (*report.findings, *suspects)):
            name = f"{paths.readable(each.holder or each.kind)}, per {each.growth_per}"
            by_name[name, kind_of(each.device)] += each.growth_bytes
    return _paired(rates[0], rates[1], 0)


def _ranks(report: Report) -> str:
    return f"of {counted(len({sample.rank for sample in report.samples}), 'rank')}"


def _devices(places: Iterable[Place]) -> str:
    kinds = Counter(kind for kind, _ in places if kind != HOST)
    devices = [counted(number, f"{kind} device") for kind, number in sorted(kinds.items())]
    return f"on {' and '.join(devices) or 'the host alone'}"


def _epochs(report: Report) -> int:
    return 1 + max(sample.epoch for sample in report.samples)


def _name(change: Change) -> str:
    return wording.holder_name(Holder(change.path, 0, change.device))


def _side_by_side(change: Change, name: str) -> str:
    rise = f"{'+' * (change.rise > 0)}{format_bytes(change.rise)}" if change.differs else "none"
    before, after = format_bytes(change.before_bytes), format_bytes(change.after_bytes)
    return f"{before:>10}  {after:>10}  {rise:>11}  {name}"
