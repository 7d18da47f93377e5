"""Asking a running worker for a survey, without waiting for it.

The question travels on the queue from which the worker takes its indices. Unpickling it makes the
survey and then raises ``queue.Empty``, so the worker's loop sees a poll that timed out. Nothing is
put into a worker beforehand, and it makes no difference how the worker was started.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard.interpreter import turns
from memguard.interpreter.introspect import instance_dict
from memguard.measure.counters.process import anonymous_rss_of
from memguard.records.surveys import Survey, Variable

_SHORTEST_TIMEOUT = 30  # seconds. A survey's pause must never trip the loader's own ``timeout``

# Source, so that a spawned worker which cannot import memguard goes on as well.
_QUESTION = """
import queue
try:
    from memguard.measure.workers.inside import answer
except Exception:
    raise queue.Empty from None
answer(path, least_gain)
raise queue.Empty
"""


class _Question:
    def __init__(self, path: str, least_gain: int | None) -> None:
        self._variables = {"path": path, "least_gain": least_gain}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_QUESTION, self._variables)


@dataclass(frozen=True)
class Worker:
    pid: int
    loader: int  # the pid of its first worker, which tells one loader from another
    indices: weakref.ref[Any]  # its queue


class Visit:
    """One question, and the file in which its answer will appear."""

    def __init__(self, worker: Worker, least_gain: int | None = None) -> None:
        """Without ``least_gain``, it asks for the largest variable and not for one that grew."""
        descriptor, self._path = tempfile.mkstemp(prefix="memguard-worker-")
        os.close(descriptor)
        weakref.finalize(self, _remove, self._path, os.getpid())
        if (indices := worker.indices()) is not None:
            with suppress(ValueError):  # the loader has closed the queue
                indices.put_nowait(_Question(self._path, least_gain))

    def survey(self) -> Survey | None:
        """None until the answer is whole."""
        try:
            with open(self._path, encoding="utf-8") as file:
                fields = json.load(file)
        except (OSError, ValueError):
            return None
        for name in ("grown", "inherited", "largest"):
            fields[name] = fields[name] and Variable(**fields[name])
        return Survey(**fields)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.remove(path)


def loader_workers(*, whole_teams: bool = False) -> list[Worker]:
    """Of each running torch loader, the largest: its siblings run the same code."""
    loaders = instance_dict(sys.modules.get("torch.utils.data.dataloader"))
    loop = instance_dict(sys.modules.get("torch.utils.data._utils.worker")).get("_worker_loop")
    cls = loaders.get("_MultiProcessingDataLoaderIter")
    if cls is None or "Empty" not in getattr(getattr(loop, "__code__", None), "co_names", ()):
        return []
    with turns.take_turn("finding loaders"):
        # A ``for`` statement's iterator has no name. And unlike a list of all objects, this search
        # writes to none of them, so it copies no page in a forked worker.
        teams = [_workers_of(obj) for obj in gc.get_referrers(cls) if type(obj) is cls]
    if whole_teams:
        return [worker for team in teams for worker in team]
    return [max(team, key=lambda worker: anonymous_rss_of(worker.pid)) for team in teams if team]


def _workers_of(iterator: object) -> list[Worker]:
    state = instance_dict(iterator)
    if state.get("_shutdown", True) or 0 < state.get("_timeout", 0) < _SHORTEST_TIMEOUT:
        return []
    pairs = zip(state.get("_workers", ()), state.get("_index_queues", ()), strict=False)
    # A forked process also has the iterators of its parent.
    own = [pair for pair in pairs if instance_dict(pair[0]).get("_parent_pid") == os.getpid()]
    return [Worker(process.pid, own[0][0].pid, weakref.ref(indices)) for process, indices in own]
