"""How high memory has gone in each phase, from the readings that are taken anyway."""

from __future__ import annotations

from collections.abc import Iterable

from memguard.records import HOST, Peak, Phase
from memguard.records.observations import BatchPair, Gauge, Reading


class PhasePeaks:
    """A high-water mark is the user's and is never reset, so it shows only the phase that moves it.

    For any other phase, the highest level that was seen is a lower bound.
    """

    def __init__(self) -> None:
        self._peaks: dict[tuple[str, Phase], Peak] = {}
        self._lowest: dict[tuple[str, Phase], int] = {}  # bytes in use
        self._highest: dict[str, int] = {}  # by device: its mark, as last read

    def note(self, phase: Phase | None, before: Reading, now: Reading) -> None:
        """The program was in this phase from one reading to the next. None: in several."""
        for device, memory in now.memory.items():
            level = memory.resident if device == HOST else memory.in_use
            if device == HOST:
                was, mark = _resident_mark(before), _resident_mark(now)
                highest = level + mark.below_peak if mark else level
                has_moved = bool(was and mark and mark.peak > was.peak)
            else:
                highest, earlier = max(level, memory.peak), before.memory.get(device)
                has_moved = memory.peak != (earlier.peak if earlier else 0)
            self._highest[device] = highest
            if phase is None:
                self._raise_the_highest(device, highest if has_moved else level)
                continue
            key = device, phase
            self._lowest[key] = min(memory.in_use, self._lowest.get(key, memory.in_use))
            self._raise(Peak(phase, highest if has_moved else level, device, exact=has_moved))

    def note_batches(self, pairs: Iterable[BatchPair]) -> None:
        """A polled batch shows what a phase needs between two readings."""
        for pair in pairs:
            if (lowest := self._lowest.get((pair.device, pair.phase))) is not None:
                level = lowest + max(pair.usual.rise, pair.last.rise)
                level = min(level, self._highest[pair.device])  # not all in use is resident
                self._raise(Peak(pair.phase, level, pair.device, exact=False))

    def peaks(self, *, between_fits: bool) -> tuple[Peak, ...]:
        """Without ``between_fits``, the time before the only fit is left out."""
        peaks = list(self._peaks.values())
        return tuple(p for p in peaks if between_fits or p.phase is not Phase.BETWEEN_FITS)

    def _raise_the_highest(self, device: str, level: int) -> None:
        """The phase that held the record has most likely set the new one."""
        peaks = (peak for peak in self._peaks.values() if peak.device == device)
        if record := max(peaks, key=lambda peak: peak.bytes, default=None):
            self._raise(Peak(record.phase, level, device, exact=False))

    def _raise(self, peak: Peak) -> None:
        known = self._peaks.get((peak.device, peak.phase))
        if known is None or (peak.bytes, peak.exact) > (known.bytes, known.exact):
            self._peaks[peak.device, peak.phase] = peak


def _resident_mark(reading: Reading) -> Gauge | None:
    """Unlike the reading's own peak, a gauge's leaves out what a heap walk took."""
    gauges = (gauge for gauge in reading.gauges if gauge.device == HOST)
    return next((gauge for gauge in gauges if gauge.limit.source == "machine"), None)
