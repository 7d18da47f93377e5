"""Timing a tool from outside, in processor time, so that no figure rests on its own accounts."""

import threading
import time
from contextlib import contextmanager
from functools import wraps


class Stopwatch:
    def __init__(self):
        self.inside = 0.0  # seconds in the tool's hooks, and in the threads that they start
        self.longest = 0.0  # in one hook
        self.whole = 0.0  # of the process, while it was running
        self._thread = threading.local()
        self._marks = []  # the process's time and ``inside``, after each hook that added much
        self._started = 0.0

    @property
    def share(self):
        """What the tool adds to the program's own time."""
        return self.inside / (self.whole - self.inside)

    @property
    def parts(self):
        """A fixed cost, and the share that the second half of the run paid."""
        half = self._started + self.whole / 2
        early = max((inside for time, inside in self._marks if time <= half), default=0)
        share = (self.inside - early) / (self.whole / 2 - (self.inside - early))
        return max(0, self.inside - share * (self.whole - self.inside)), share

    def timed(self, hook):
        @wraps(hook)
        def timed(*args, **kwargs):
            if getattr(self._thread, "is_inside", False):
                return hook(*args, **kwargs)
            self._thread.is_inside, started = True, time.thread_time()
            try:
                return hook(*args, **kwargs)
            finally:
                ended = time.thread_time()
                spent = ended - started - (time.thread_time() - ended)  # less the clock's own
                self._thread.is_inside = False
                self.inside += spent
                self.longest = max(self.longest, spent)
                if self.inside > (self._marks[-1][1] if self._marks else 0) + 0.001:
                    self._marks.append((time.process_time(), self.inside))

        return timed

    def subclass(self, tool, is_hook=lambda name: name.startswith("on_")):
        """With a stopwatch around each hook that the tool's own package defines."""
        package = tool.__module__.split(".")[0]
        own = [c for c in tool.__mro__ if c.__module__.startswith(package) and _is_a_tool(c)]
        names = {name for cls in own for name in vars(cls) if is_hook(name)}
        hooks = {name: self.timed(getattr(tool, name)) for name in names}
        return type(tool.__name__, (tool,), hooks | {"__module__": tool.__module__})

    @contextmanager
    def running(self):
        start = threading.Thread.start

        def start_timed(thread):
            if getattr(self._thread, "is_inside", False):
                thread.run = self._counted(thread.run)
            start(thread)

        threading.Thread.start, self._started = start_timed, time.process_time()
        try:
            yield self
        finally:
            self.whole += time.process_time() - self._started
            threading.Thread.start = start

    def _counted(self, run):
        def counted():
            run()
            self.inside += time.thread_time()

        return counted


def _is_a_tool(cls):
    return cls.__name__ != "Callback"
