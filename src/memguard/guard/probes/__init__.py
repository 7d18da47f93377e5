"""The ways of looking closer, all behind one protocol."""

from __future__ import annotations

from collections.abc import Callable

from memguard.analysis.thresholds import Thresholds
from memguard.config import Config
from memguard.guard.pacing.budget import Budget
from memguard.guard.probes.base import Probe
from memguard.guard.probes.inside_workers import InsideWorkers
from memguard.guard.probes.layers import Layers
from memguard.guard.probes.native_lines import NativeLines
from memguard.guard.probes.native_signs import NativeSigns
from memguard.guard.probes.phases import Phases
from memguard.guard.probes.source import SourceReader
from memguard.guard.probes.spikes import Spikes
from memguard.guard.probes.walks import HeapWalks, OwnerWalks
from memguard.guard.probes.workers import Workers
from memguard.guard.state.series import SeriesStore
from memguard.measure.counters.reader import Counters
from memguard.observations import Clues


def standard_probes(
    config: Config,
    rules: Thresholds,
    series: SeriesStore,
    clues: Clues,
    counters: Counters,
    budget: Budget,
    remark: Callable[[str], None],
) -> list[Probe]:
    owners = OwnerWalks(series, remark)
    signs = NativeSigns(series, clues)
    return [
        owners,
        HeapWalks(series, clues, counters, owners),
        Workers(series, counters),
        Phases(clues),
        SourceReader(clues),
        Spikes(series, counters, budget, rules),
        *([Layers(clues)] if config.inspect_layers else []),
        signs,
        *([NativeLines(series, signs.note_trace)] if config.trace_native else []),
        InsideWorkers(series, clues, counters, rules, remark),
    ]
