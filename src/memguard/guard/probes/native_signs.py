"""Watching for signs of the usual causes, while there is growth that no object holds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from memguard.analysis import thresholds
from memguard.analysis.kinds.native_advice import Signs, Trace, pointer_of
from memguard.analysis.requests import ExplainNative, Request
from memguard.analysis.timeline import Timeline
from memguard.guard.fit import Fit
from memguard.guard.position import Batches
from memguard.guard.probes.base import Probe
from memguard.measure.batches import shapes_in
from memguard.measure.native import signs
from memguard.records import Phase
from memguard.records.observations import Clues, Pointer


class NativeSigns(Probe):
    """The one writer of the pointer into native code, to which a trace may add."""

    part = "explaining native growth"
    answers = ExplainNative

    def __init__(self, timeline: Timeline, clues: Clues) -> None:
        self._timeline, self._clues = timeline, clues
        self._signs = Signs()
        self._trace: Trace | None = None
        self._asked_at = -1
        self._asked = 0
        self._counts: dict[str, list[int]] = defaultdict(list)
        self._shapes: dict[str, set[object]] = defaultdict(set)
        self._phase: Phase | None = None  # whose batches to sample
        self._batches_left = thresholds.RECENT

    @property
    def is_busy(self) -> bool:
        return self._phase in (Phase.TRAIN, Phase.VALIDATION) and self._batches_left > 0

    def answer(self, request: Request, fit: Fit) -> bool:
        assert isinstance(request, ExplainNative)
        if self._asked_at == self._timeline.now.serial:
            return False
        self._asked_at, self._asked = self._timeline.now.serial, self._asked + 1
        self._phase = request.phase
        # Ever more rarely, since a leak that the user lives with is asked about for days.
        if self._asked > thresholds.RECENT and self._asked.bit_count() > 1:
            return False
        for what, count in signs.process_counts().items():
            self._counts[what].append(count)
        has_tape, has_cache = signs.tensorflow_recorders(fit.subject(), fit.thread)
        self._signs = replace(
            self._signs,
            profilers=tuple(signs.active_profilers()),
            has_persistent_tape=has_tape,
            has_endless_cache=has_cache,
            cycle=self._signs.cycle or signs.loop_over_cycle(fit.thread),
            counts=self._counts,
            has_session=fit.has_session and request.phase is Phase.BETWEEN_FITS,
        )
        return self._publish()

    def note_trace(self, trace: Trace) -> None:
        self._trace = trace
        self._publish()

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        return 0 if self._batches_left and batches.phase is self._phase else None

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        self._batches_left -= 1
        if batch is not None:
            self._shapes["the batch"].add(shapes_in(batch))
        else:
            for name, shape in signs.variable_shapes(fit.subject(), fit.thread).items():
                self._shapes[name].add(shape)
        if not self._batches_left:
            self._signs = replace(
                self._signs,
                shapes={name: len(shapes) for name, shapes in self._shapes.items()},
                cycle=self._signs.cycle or signs.loop_over_cycle(fit.thread),
            )
            self._shapes.clear()
            self._publish()

    def _publish(self) -> bool:
        pointer = pointer_of(self._signs, self._trace)
        is_new = pointer != (self._clues.in_native_code or Pointer())
        if is_new:
            self._clues.in_native_code = pointer
        return is_new
