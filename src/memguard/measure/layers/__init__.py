"""Layer inspection: run a copy of each layer on its own, to find one that leaks natively."""

from memguard.measure.layers.recorder import InputRecorder
from memguard.measure.layers.search import find_leaking_layer

__all__ = ["InputRecorder", "find_leaking_layer"]
