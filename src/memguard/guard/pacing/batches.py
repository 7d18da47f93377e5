"""The batches of one phase: when to read the counters, and where to cut a long pass into slices."""

from __future__ import annotations

from memguard.guard.state.timeline import Timeline
from memguard.observations import Pass, Progress, Reading
from memguard.records import Phase
from memguard.units import MIB

_SLICE_SECONDS = 60.0
_SLICE_BYTES = 16 * MIB
_CALM_SECONDS = 1.0  # between readings, while nothing grows
_READINGS_BEFORE_LIMIT = 16
_TIGHT_HEADROOM = 512 * MIB
_TIGHT_STRIDE = 8
_SHARED_DISCOUNT = 8  # batches from workers come and go, and one alone must not end a slice


class Lane:
    """Training's or validation's passes over the data, during one fit."""

    def __init__(self, phase: Phase, patience: int) -> None:
        self.phase = phase
        self.passes = 0
        self.length: int | None = None  # batches in this pass; if unsaid, in the one before
        self.endless = False
        self.index = -1  # of the latest batch to begin
        self.due = 0  # the batch before which the counters are next read
        self.slices = Timeline("step", patience)
        self.left_behind: dict[str, int] = {}  # by device: bytes that the last two passes each kept
        self._kept: dict[str, int] = {}  # ... and the last one
        self._patience = patience
        self._earlier_steps = 0
        self._stride = 1
        self._pass_began: Reading | None = None
        self._tick: tuple[int, Reading] | None = None
        self._slice_start: Reading | None = None

    @property
    def steps(self) -> int:
        """Batches finished in this fit."""
        return max(0, self._earlier_steps + max(0, self.index))

    def within(self, only: bool = False) -> Pass:
        left = None if self.length is None else max(0, self.length - self.index)
        return Pass(self.endless, left, training=self.phase is Phase.TRAIN, only=only)

    def progress(
        self, epoch: int, epochs: int | None, steps: int | None, *, in_epoch: bool
    ) -> Progress:
        """Where training stands, in a fit planned to end at ``epochs`` or after ``steps``."""
        left = None if steps is None else max(0, steps - self.steps)
        if not self.length:
            return Progress(epoch, epochs, None, left)
        done = epoch + (max(0, self.index) / self.length if in_epoch else 0)
        ends = [
            end
            for end in (epochs, None if left is None else done + left / self.length)
            if end is not None
        ]
        if not ends:
            return Progress(done, None, self.length, None)
        return Progress(done, min(ends), self.length, round(max(0, min(ends) - done) * self.length))

    def begin_pass(self, reading: Reading, length: int | None, *, endless: bool = False) -> None:
        batches = self.index + 1
        self._earlier_steps += batches
        self.due = max(1, self.due - batches)
        self.passes, self.index, self.endless = self.passes + 1, -1, endless
        self.length = length or batches or None
        # Short passes are windows themselves. Slices run on only through long training ones.
        was_short = self._pass_began and reading.time - self._pass_began.time < _SLICE_SECONDS
        if self.phase is not Phase.TRAIN or was_short:
            self.slices = Timeline("step", self._patience)
        self._pass_began, self._slice_start, self._tick = reading, reading, None

    def end_pass(self, reading: Reading) -> None:
        start = (self._pass_began or reading).memory
        kept = {d: m.in_use - start.get(d, m).in_use for d, m in reading.memory.items()}
        self.left_behind = {d: min(size, self._kept.get(d, size)) for d, size in kept.items()}
        self._kept = kept

    def skip(self, batches: int) -> None:
        """These were done before a resume, and are no steps of this fit."""
        self._earlier_steps -= batches

    def is_slice_over(self, reading: Reading) -> bool:
        start = self._slice_start
        if start is None:
            return False
        return reading.time - start.time >= _SLICE_SECONDS or _rise(start, reading) >= _SLICE_BYTES

    def start_slice(self, reading: Reading) -> None:
        self._slice_start = reading

    def pace(self, reading: Reading, cost: float) -> None:
        """Choose the next batch to read at: far off while calm, sooner as memory climbs."""
        stride = 2.0 * self._stride
        headroom = min(
            (m.limit.headroom for m in reading.memory.values() if m.limit), default=1 << 62
        )
        if self._tick is not None and (steps := self.index - self._tick[0]) > 0:
            then = self._tick[1]
            step_seconds = max(1e-6, (reading.time - then.time) / steps)
            stride = min(stride, max(_CALM_SECONDS, 1000 * cost) / step_seconds)
            if (per_step := _rise(then, reading) / steps) > 0:
                stride = min(
                    stride, min(_SLICE_BYTES / 2, headroom / _READINGS_BEFORE_LIMIT) / per_step
                )
        if headroom < _TIGHT_HEADROOM:
            stride = min(stride, _TIGHT_STRIDE)
        self._stride = max(1, int(stride))
        self._tick, self.due = (self.index, reading), self.index + self._stride


def _rise(then: Reading, now: Reading) -> int:
    private = max(
        max(memory.in_use - before.in_use, memory.resident - before.resident)
        for device, memory in now.memory.items()
        for before in [then.memory.get(device, memory)]
    )
    return max(private, (now.shared - then.shared) // _SHARED_DISCOUNT)
