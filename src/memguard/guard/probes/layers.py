"""Searching the layers for a native leak, at most once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memguard.analysis.requests import InspectLayers, Request
from memguard.guard.fit import Fit
from memguard.guard.position import Batches
from memguard.guard.probes.base import Probe
from memguard.records.observations import Clues

if TYPE_CHECKING:
    from memguard.measure.layers import InputRecorder


class Layers(Probe):
    part = "layer inspection"
    answers = InspectLayers

    def __init__(self, clues: Clues) -> None:
        self._clues = clues
        self._wants_inputs = False
        self._recorder: InputRecorder | None = None
        self._inputs: object = None

    def answer(self, request: Request, fit: Fit) -> bool:
        from memguard.measure.layers import find_leaking_layer

        assert isinstance(request, InspectLayers)
        self._wants_inputs = self._inputs is None
        if self._clues.layer or not request.now:
            return False
        model = fit.subject().model
        search = find_leaking_layer(model, training=request.training, inputs=self._inputs)
        self._clues.layer = f"model{search.leak.path}" if search.leak else None, search.note
        return True

    def first_batch(self, batches: Batches, fit: Fit) -> int | None:
        return 0 if self._wants_inputs else None

    def begin_batch(self, batches: Batches, batch: object, fit: Fit) -> None:
        from memguard.measure.layers import InputRecorder

        self._wants_inputs = False
        self._recorder = InputRecorder(fit.subject().model)
        self._inputs = self._recorder.shapes

    def end_batch(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None
