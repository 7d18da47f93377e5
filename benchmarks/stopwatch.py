"""Timing a callback's hooks from outside, so that no figure rests on memguard's own accounts."""

import time
from functools import wraps

from memguard.measure.counters.peaks import PeakWatch


class Stopwatch:
    def __init__(self):
        self.inside = 0.0  # seconds in hooks, and on the processor in memguard's threads
        self.longest = 0.0
        self._depth = 0

    def attach(self, guard):
        for name in dir(guard):
            if name.startswith("on_") and any(
                name in vars(cls) for cls in type(guard).__mro__ if "memguard" in cls.__module__
            ):
                setattr(guard, name, self._timed(getattr(guard, name)))
        stop = PeakWatch.stop

        def stop_and_count(watch):
            batches = stop(watch)
            self.inside += watch.seconds
            return batches

        PeakWatch.stop = stop_and_count
        return guard

    def _timed(self, hook):
        @wraps(hook)
        def timed(*args, **kwargs):
            self._depth += 1
            started = time.perf_counter()
            try:
                return hook(*args, **kwargs)
            finally:
                spent = time.perf_counter() - started
                self._depth -= 1
                if not self._depth:
                    self.inside += spent
                    self.longest = max(self.longest, spent)

        return timed
