"""A run's samples, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

from memguard.records import Sample


class SampleSeries:
    """Samples in order of arrival, thinned so that the whole span and its peaks survive.

    The first sample and the newest eighth are always kept. The rest is cut into equal stretches
    of the run, and each keeps its trough and every device's peaks.
    """

    def __init__(self, samples: Iterable[Sample] = (), *, capacity: int = 2000) -> None:
        self._capacity = capacity
        self._samples: dict[int, Sample] = {}  # by arrival number, as clocks can go backwards
        self._arrivals = 0
        for sample in samples:
            self.append(sample)

    def append(self, sample: Sample) -> None:
        self._samples[self._arrivals] = sample
        self._arrivals += 1
        if len(self._samples) > self._capacity:
            self._thin()

    def __iter__(self) -> Iterator[Sample]:
        # A copy, since a report may be read on one thread while another appends.
        return iter(list(self._samples.values()))

    def __len__(self) -> int:
        return len(self._samples)

    def _thin(self) -> None:
        recent = self._arrivals - max(1, self._capacity // 8)
        old = [number for number in self._samples if number < recent]
        devices = {device for sample in self._samples.values() for device in sample.memory}
        stretches = max(1, self._capacity * 5 // 8 // (2 * len(devices) + 1))
        kept = {0}
        for _, numbers in groupby(old, key=lambda number: number * stretches // recent):
            kept |= self._extremes(list(numbers))
        self._samples = {n: s for n, s in self._samples.items() if n in kept or n >= recent}

    def _extremes(self, numbers: list[int]) -> set[int]:
        peaks: dict[tuple[str, str], tuple[int, int]] = {}
        totals = []
        for number in numbers:
            total = 0
            for device, memory in self._samples[number].memory.items():
                total += memory.in_use
                for counter, size in (("in_use", memory.in_use), ("resident", memory.resident)):
                    if size >= peaks.get((device, counter), (size, 0))[0]:
                        peaks[device, counter] = (size, number)
            totals.append((total, number))
        return {min(totals)[1], *(number for _, number in peaks.values())}
