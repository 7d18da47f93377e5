"""The private memory of child processes: a forked one's resident memory is mostly the parent's."""

from __future__ import annotations

import math
import multiprocessing.process
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from memguard.interpreter import clocks
from memguard.measure.counters.process import anonymous_rss, anonymous_rss_of
from memguard.measure.counters.shared_files import abandoned_bytes

_MOST_REMEMBERED = 4096
_REST = 200  # times the last exact read's duration, until an estimate asks for the next
_BY_RESIDENT = (
    "the private memory of child processes cannot be read here, so their resident memory stands in"
)
_UNREAD = "the memory of a child process cannot be read, so a leak in it would go unseen"


class WorkerMemory:
    def __init__(self, remarks: set[str]) -> None:
        self._remarks = remarks
        self._inherited: dict[int, int] = {}  # by pid: what is resident and not private
        self._next_read = 0.0
        self.private: dict[int, int] = {}  # by pid, as last read
        self.ours: dict[int, int] = {}  # by pid: what looking inside it has taken
        self._copied: Counter[int] = Counter()  # by pid: pages that our walks took from sharing
        self._ever: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self._least_shared = math.inf

    def note_shared(self, used: int) -> None:
        """While shared memory is above its lowest, remember who may have made its files."""
        self._least_shared = min(self._least_shared, used)
        if used > self._least_shared:
            self._ever.extend(children().difference(self._ever))

    def abandoned(self) -> int:
        """What those that have ended left in shared memory."""
        ended = set(self._ever).difference(children())
        return abandoned_bytes(ended) if ended else 0

    def read(self) -> int | None:
        """Exactly, which takes ten milliseconds for each. None if there are none."""
        started = clocks.monotonic()
        private = self.private = {pid: self._private(pid) for pid in children()}
        self._inherited = {pid: anonymous_rss_of(pid) - size for pid, size in private.items()}
        self._next_read = clocks.monotonic() + _REST * (clocks.monotonic() - started)
        for by_pid in (self.ours, self._copied):
            for ended in by_pid.keys() - private.keys():
                del by_pid[ended]
        return sum(private.values()) if private else None

    @property
    def our_share(self) -> int:
        """Of what was last read. It ends with the workers that it was taken in."""
        return sum(self.ours.values()) + self._copied.total()

    @contextmanager
    def discounting_copies(self) -> Iterator[None]:
        """A page that the parent writes to becomes private to a forked child that shared it."""
        before = Counter({pid: self._private(pid) for pid in children()})
        yield
        self._copied += Counter({pid: self._private(pid) for pid in before}) - before

    def estimate(self) -> int:
        """Quickly, from what has become resident since. That misses copied pages for a while."""
        pids = children()
        if pids and clocks.monotonic() >= self._next_read:
            return self.read() or 0
        resident = {pid: anonymous_rss_of(pid) for pid in pids}
        self._inherited = {pid: self._inherited.get(pid, now) for pid, now in resident.items()}
        return sum(max(0, now - self._inherited[pid]) for pid, now in resident.items())

    def _private(self, pid: int) -> int:
        try:
            process = psutil.Process(pid)
            try:
                return int(process.memory_full_info().uss)
            except psutil.AccessDenied:  # macOS keeps this to root
                resident = anonymous_rss(process)
                self._remarks.add(_BY_RESIDENT)
                return resident
        except psutil.AccessDenied:
            self._remarks.add(_UNREAD)
        except psutil.Error:  # it has just exited
            pass
        return 0


def children() -> set[int]:
    """``active_children`` would reap those that have ended, which another thread may be joining."""
    started = list(vars(multiprocessing.process).get("_children", ()))
    return {pid for child in started if (pid := getattr(vars(child).get("_popen"), "pid", None))}
