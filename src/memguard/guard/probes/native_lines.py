"""Tracing a bounded stretch of the phase that grows, for the line whose allocations survive."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from memguard.analysis import thresholds
from memguard.analysis.kinds.native_advice import Trace
from memguard.analysis.requests import ExplainNative, Request
from memguard.analysis.thresholds import explains
from memguard.analysis.timeline import Timeline
from memguard.guard.fit import Fit
from memguard.guard.position import Batches
from memguard.guard.probes.base import Probe
from memguard.measure.native.capture import (
    ROOM_FOR_SYMBOLS,
    ROOM_FOR_TRACE,
    CannotTraceError,
    Capture,
    read,
)
from memguard.measure.native.libraries import allocator_of
from memguard.measure.native.lines import Line, Place, callers, gaining_lines
from memguard.records import HOST, Phase

_WITH_BATCHES = (Phase.TRAIN, Phase.VALIDATION)
_TRIES_PER_EPOCH = 2  # its end comes in two stretches, before and after validation


class NativeLines(Probe):
    """It starts at the first suspicion, so that the line is there for the warning."""

    part = "tracing native allocations"
    answers = ExplainNative

    def __init__(self, timeline: Timeline, tell: Callable[[Trace], None]) -> None:
        self._timeline, self._tell = timeline, tell
        self._growth: ExplainNative | None = None  # that is waiting for a trace
        self._tries_left = thresholds.SUSPICION * _TRIES_PER_EPOCH
        self._capture: Capture | None = None
        self._baseline: Capture | None = None  # of one batch; the same object while that runs
        self._batches: Batches | None = None
        self._first = 0  # the batch at which the capture began
        self._started = 0.0
        self._outer: set[Place] = set()

    @property
    def is_busy(self) -> bool:
        return self._growth is not None

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, ExplainNative)
        # From fit to fit, all that the running fit has made would look like the leak.
        can_trace = request.device == HOST and request.phase is not Phase.BETWEEN_FITS
        if can_trace and self._tries_left > 0 and self._capture is None:
            self._growth = request
        return False

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        return 0 if self._growth and self._growth.phase is batches.phase else None

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        left = math.inf if batches.left is None else batches.left / fit.batches_per_hook
        if self._capture is None:
            has_baseline = left > thresholds.TRUST  # one for it, and enough to stand out from it
            if has_baseline or not batches.index:
                self._start(batches, fit, symbols=not has_baseline)
                self._baseline = self._capture if has_baseline else None
        elif self._capture is self._baseline:
            self._capture.stop()
            self._start(batches, fit)
        elif (
            batches.index - self._first >= thresholds.WATCHED_BATCHES
            or (left <= 1 and self._baseline)  # end where the baseline did: before a batch
            or time.monotonic() - self._started > thresholds.TRACED_SECONDS
        ):
            self._finish()

    def begin_phase(self, phase: Phase, fit: Fit) -> None:
        if self._growth and self._growth.phase is phase and phase not in _WITH_BATCHES:
            self._start(None, fit)

    def end_phase(self, ended: Phase | None, fit: Fit) -> None:
        if self._capture is not None and ended is not None:
            self._finish()

    def end_fit(self) -> None:
        self._discard()

    def _start(self, batches: Batches | None, fit: Fit, *, symbols: bool = True) -> None:
        room = self._timeline.observations[-1].reading.memory[HOST].limit
        headroom = room.headroom if room else math.inf
        self._batches, self._first = batches, batches.index if batches else 0
        self._started, self._outer = time.monotonic(), callers(fit.thread)
        tries, self._tries_left = self._tries_left, 0  # which stands if anything here fails
        growth, self._growth = self._growth, None
        try:
            if headroom < ROOM_FOR_TRACE:
                raise CannotTraceError("too little memory was left to run memray")
            self._capture = Capture(
                thresholds.TRUST * thresholds.TRACED_SECONDS,
                symbols=symbols and headroom >= ROOM_FOR_SYMBOLS,
            )
        except (CannotTraceError, ImportError, OSError) as error:
            self._discard()
            self._tell(Trace(failure=str(error)))
        else:
            self._tries_left, self._growth = tries, growth

    def _finish(self) -> None:
        assert self._capture is not None
        self._capture.stop()
        self._tries_left -= _TRIES_PER_EPOCH if self._batches else 1
        try:
            line = self._leaking_line()
        except CannotTraceError as error:
            self._tries_left = 0
            self._tell(Trace(failure=str(error)))
        else:
            if line:
                self._tries_left = 0
                self._tell(_trace_of(line))
            elif self._tries_left <= 0:
                self._tell(Trace(failure="no allocations that memray can see account for it"))
        finally:
            # The next try waits for the next request, but for the rest of this epoch's end.
            waiting = self._growth if self._tries_left % _TRIES_PER_EPOCH else None
            self._discard()
            self._growth = waiting

    def _leaking_line(self) -> Line | None:
        assert self._capture is not None
        baseline = None if self._baseline is self._capture else self._baseline
        stacks, *replaced = read([self._capture, *filter(None, [baseline])])
        expected = self._expected(has_baseline=baseline is not None)
        for mappings in (False, True):
            lines = gaining_lines(
                stacks, replaced[0] if replaced else [], self._outer, mappings=mappings
            )
            if baseline is None:  # only its size can tell a leak from the last step's gradients
                lines = [line for line in lines if explains(expected, line.gain)]
            if lines and explains(sum(line.gain for line in lines), expected):
                return min(lines, key=lambda line: abs(math.log(line.gain / expected)))
        return None

    def _expected(self, *, has_baseline: bool) -> float:
        """What the counters say that the stretch has leaked."""
        growth, batches = self._growth, self._batches
        assert growth is not None
        if batches is None:
            return max(1.0, growth.per_epoch)
        done = max(1, batches.index + batches.is_running * (not has_baseline) - self._first)
        return max(1.0, growth.per_batch * max(1, done - has_baseline))

    def _discard(self) -> None:
        for capture in filter(None, (self._capture, self._baseline)):
            capture.discard()
        self._capture = self._baseline = self._batches = self._growth = None


def _trace_of(line: Line) -> Trace:
    allocator, library = allocator_of(line.native)
    frame = line.frame
    if frame is None or not line.is_the_programs:
        file = "/".join(frame.file.split(os.sep)[-2:]) if frame else ""
        place = f"{frame.function} ({file}:{frame.line})" if frame else ""
        return Trace(line.gain, None, None, place, allocator, library)
    function = None if frame.function == "<module>" else frame.function
    return Trace(line.gain, f"{frame.file}:{frame.line}", function, "", allocator, library)
