"""The batches of one phase: how many are done, and before which to read the counters next."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping

from memguard.analysis import thresholds
from memguard.guard.fit import Fit
from memguard.observations import Progress, Reading
from memguard.records import Phase


class Batches:
    """Training's or validation's passes over the data, during one fit."""

    def __init__(self, phase: Phase, fit: Fit) -> None:
        self.phase = phase
        self.passes = 0
        self.length: int | None = None  # of this pass; if unsaid, of the one before
        self.endless = False
        self.index = 0  # batches of this pass that are done, which is also the next one's index
        self.is_running = False  # that one has begun
        self.due = 0  # the batch before which the counters are next read
        self.left_behind: dict[str, int] = {}  # by device: bytes that the last two passes each kept
        self._fit = fit
        self._kept: dict[str, int] = {}  # ... and the last one
        self._earlier = 0
        self._stride = 1
        self._needed_by = sys.maxsize  # batches done, by when time or a rise calls for a reading
        self._began: Reading | None = None
        self._tick: tuple[int, Reading] | None = None
        self._flat_until = 0  # batches done, as of the last glimpse that showed no rise

    @property
    def done(self) -> int:
        """In this fit."""
        return max(0, self._earlier + self.index)

    def begin_pass(self, reading: Reading, length: int | None, *, endless: bool) -> None:
        self._earlier += self.index
        self.due = max(1, self.due - self.index)
        self.length = length or self.index or None
        self.passes, self.index, self.endless = self.passes + 1, 0, endless
        self._began, self._tick, self.is_running = reading, None, False

    def end_pass(self) -> None:
        """The batch that was running is done. A pass with no batches counts as one."""
        if self.is_running:
            most = max(self.length or 0, self.index + 1)
            self.index = min(self.index + self._fit.batches_per_hook, most)
        self.index, self.is_running = max(1, self.index), False

    def repeat(self, reading: Reading, length: int | None) -> None:
        """End this pass and begin the next, as quickly as can be."""
        if self.is_running:
            self.end_pass()
        done = self.index or 1
        self._earlier += done
        self.due = self.due - done if self.due > done else 1
        self.length, self.passes, self.index = length or done, self.passes + 1, 0
        self._began, self._tick = reading, None

    def note_kept(self, reading: Reading) -> None:
        start = (self._began or reading).memory
        kept = {d: m.in_use - start.get(d, m).in_use for d, m in reading.memory.items()}
        self.left_behind = {d: min(size, self._kept.get(d, size)) for d, size in kept.items()}
        self._kept = kept

    def skip(self, batches: int) -> None:
        """These were done before a resume, and are no steps of this fit."""
        self._earlier -= batches

    def progress(self, epoch: int, epochs: int | None, *, in_pass: bool) -> Progress:
        """Where these passes stand, in a fit planned to end at ``epochs`` or after its steps."""
        left = None if self._fit.steps is None else max(0, self._fit.steps - self.done)
        done: float = epoch
        end: float | None = epochs
        if self.length:
            done += self.index / self.length if in_pass else 0
            ends = [epochs, None if left is None else done + left / self.length]
            end = min((each for each in ends if each is not None), default=None)
            left = None if end is None else round(max(0, end - done) * self.length)
        hook = self._fit.batches_per_hook
        return Progress(done, end, self.length, left, self.left, self.endless, hook)

    @property
    def left(self) -> int | None:
        return None if self.length is None else max(0, self.length - self.index)

    def start_calmly(self) -> None:
        """For a fit like the ones before it: its first rise counts only against the room."""
        if self._began is not None:
            self._stride, self._tick = thresholds.CALM_STRIDE, (0, self._began)

    def rest(self, room: float) -> None:
        """The reading as the pass began stands in for the next one that was due."""
        self.due = max(self.due, self._stride)
        self.keep_within(room)

    def keep_within(self, room: float) -> None:
        """The room may have shrunk since the stride was chosen."""
        self.due = int(min(self.due, self.index + _safe_stride(room)))

    @property
    def is_due_only_in_case(self) -> bool:
        """Whether nothing but the chance of a sudden leak calls for the reading that is due."""
        return self.done < self._needed_by

    def pace(
        self, reading: Reading, transients: Mapping[str, int], rest: float, rise_per_reading: int
    ) -> None:
        """Choose the next batch to read at: far off while calm, sooner as memory climbs.

        ``rest`` is the time that pays for one reading.
        """
        rooms = {g.name: g.limit.headroom - transients.get(g.name, 0) for g in reading.gauges}
        room = min((rooms[g.name] for g in reading.gauges if g.is_general), default=math.inf)
        strides: list[float] = [sys.maxsize]
        index, then = self._tick or (0, self._began)
        if then is not None and (steps := self.index - index) > 0:
            if self._tick:  # a pass's first batches are slow
                seconds = max(thresholds.CALM_SECONDS, rest)
                strides.append(seconds * steps / max(1e-6, reading.time - then.time))
            steps = min(steps, self.done - self._flat_until)
            if (rise := _rise(then, reading)) > 0 and then is not self._began:
                strides.append(steps * rise_per_reading / rise)
            used = {gauge.name: gauge.limit.used for gauge in then.gauges}
            for name, limit in ((gauge.name, gauge.limit) for gauge in reading.gauges):
                if (rise := limit.used - used.get(name, limit.used)) > 0:
                    strides.append(steps * rooms[name] / thresholds.READINGS_BEFORE_LIMIT / rise)
        self._tick, self._needed_by = (self.index, reading), self.done + int(min(strides))
        self._advance(room)

    def note_glimpse(self, latest: Reading) -> None:
        """It has shown that this reading still holds, so any rise from it has yet to come."""
        self._tick, self._flat_until = self._tick or (0, latest), self.done
        self._advance(latest.headroom)

    def _advance(self, room: float) -> None:
        in_case = min(_safe_stride(room), thresholds.STRIDE_GROWTH * self._stride)
        self._stride = max(1, int(min(in_case, self._needed_by - self.done)))
        self.due = self.index + self._stride


def _safe_stride(room: float) -> float:
    """It leaves the steps in which a first rise is borne out."""
    return max(thresholds.CALM_STRIDE, room / thresholds.SUDDEN_LEAK - thresholds.PERIODS_TO_TRUST)


def _rise(then: Reading, now: Reading) -> int:
    private = max(
        max(memory.in_use - before.in_use, memory.resident - before.resident)
        for device, memory in now.memory.items()
        for before in [then.memory.get(device, memory)]
    )
    return max(private, (now.shared - then.shared) // thresholds.SHARED_DISCOUNT)
