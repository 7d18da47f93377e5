"""The ways of looking closer, all behind one protocol."""

from __future__ import annotations

from collections.abc import Callable

from memguard.analysis.thresholds import Rules
from memguard.analysis.timeline import Timeline
from memguard.config import Config
from memguard.guard.budget import Budget
from memguard.guard.probes.base import Probe
from memguard.guard.probes.inside_workers import InsideWorkers
from memguard.guard.probes.layers import Layers
from memguard.guard.probes.native_lines import NativeLines
from memguard.guard.probes.native_signs import NativeSigns
from memguard.guard.probes.overlaps import Overlaps
from memguard.guard.probes.source import SourceReader
from memguard.guard.probes.spikes import Spikes
from memguard.guard.probes.walks import HeapWalks, OwnerWalks
from memguard.guard.probes.workers import Workers
from memguard.measure.counters.reader import Counters
from memguard.records.observations import Clues


def standard_probes(
    config: Config,
    rules: Rules,
    timeline: Timeline,
    clues: Clues,
    counters: Counters,
    budget: Budget,
    remark: Callable[[str], None],
) -> list[Probe]:
    owners = OwnerWalks(timeline, counters, remark)
    signs = NativeSigns(timeline, clues)
    return [
        owners,
        HeapWalks(timeline, clues, counters, owners),
        Workers(timeline, clues, counters, rules),
        SourceReader(clues),
        Overlaps(clues),
        Spikes(clues, counters, budget, rules),
        *([Layers(clues)] if config.inspect_layers else []),
        signs,
        *([NativeLines(timeline, signs.note_trace)] if config.trace_native else []),
        InsideWorkers(timeline, clues, counters, rules, remark),
    ]
