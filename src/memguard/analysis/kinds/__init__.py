"""One file for each kind of finding: when it fits, its evidence, and what to change."""

from __future__ import annotations

from typing import Protocol

from memguard.analysis.evidence import Cause
from memguard.analysis.kinds import (
    batch_spike,
    buffer_growth,
    checkpoint_retained,
    cycle_garbage,
    fit_leftover,
    fragmentation,
    graph_retained,
    holder_growth,
    native_growth,
    retracing,
    validation_leak,
    worker_growth,
)
from memguard.records import Kind, Phase


class Detector(Protocol):
    @property
    def KIND(self) -> Kind: ...

    def fits(self, cause: Cause) -> bool: ...

    def evidence(self, cause: Cause) -> str:
        """Completes "28.0 MiB on cpu ..."."""

    def remedy(self, cause: Cause) -> str:
        """The permanent change to the program."""


IN_ORDER: tuple[Detector, ...] = (
    checkpoint_retained,
    buffer_growth,
    graph_retained,
    retracing,
    fit_leftover,
    validation_leak,
    holder_growth,
    cycle_garbage,
    worker_growth,
    batch_spike,
    native_growth,
    fragmentation,
)


def of(cause: Cause) -> Detector:
    return next(detector for detector in IN_ORDER if detector.fits(cause))


def phase_of(cause: Cause) -> Phase:
    """What an earlier fit leaves behind was made during it, and becomes a leak as it ends."""
    return Phase.BETWEEN_FITS if of(cause).KIND is Kind.FIT_LEFTOVER else cause.phase
