"""When to search the layers for a native leak, and what to make of the answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from memguard.analysis.evidence import Cause, Source
from memguard.measure.walk.roots import Subject
from memguard.records import Phase

if TYPE_CHECKING:
    from memguard.measure.layers import InputRecorder, LayerSearch


class LayerInspection:
    """Runs at most once, and only for growth within a fit that heap walks do not explain."""

    def __init__(self) -> None:
        self.wants_inputs = False
        self._recorder: InputRecorder | None = None
        self._inputs: object = None
        self._search: LayerSearch | None = None

    def record_batch(self, model: object) -> None:
        from memguard.measure.layers import InputRecorder

        self.wants_inputs = False
        self._recorder = InputRecorder(model)
        self._inputs = self._recorder.shapes

    def stop_recording(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def explain(self, cause: Cause, subject: Callable[[], Subject]) -> Cause:
        if cause.source is not Source.NATIVE or cause.unit == "fit":
            return cause
        self.wants_inputs = self._inputs is None
        if self._search is None and cause.searched:
            from memguard.measure.layers import find_leaking_layer

            training = cause.phase is not Phase.VALIDATION
            self._search = find_leaking_layer(
                subject().model, training=training, inputs=self._inputs
            )
        if self._search is None:
            return cause
        leak = self._search.leak
        return replace(
            cause, layer=f"model{leak.path}" if leak else None, layer_note=self._search.note
        )
