"""The state of a loader's persistent workers, which goes on from one epoch to the next.

A worker unpickles what it takes from its queue, and that is how it is made to run these functions.
"""

from __future__ import annotations

import pickle
import queue
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from memguard.durable import drafted
from memguard.errors import RestartError
from memguard.integrations.restart.loaders import Draws
from memguard.integrations.restart.marks import is_of
from memguard.interpreter.introspect import instance_dict

_SECONDS_TO_ANSWER = 120  # it first makes the batches that it was asked for
_noted = [b""]  # in a worker: its state as the pass began


class _Errand(NamedTuple):
    act: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _run, tuple(self)


def are_running(obj: object) -> bool:
    is_loader = is_of(obj, "torch.utils.data", "DataLoader")
    return is_loader and instance_dict(obj).get("_iterator") is not None


def note(loader: Any) -> None:
    """Before a pass. By a restart inside it they have read ahead, so it is read again from here."""
    for each in _queues(loader):
        each.put(_Errand(_note, ()))


def fetch(loader: Any, *, as_noted: bool) -> list[bytes]:
    """Generators and counters. Whatever else a dataset gathers there is taken for a cache."""
    with tempfile.TemporaryDirectory() as folder:
        answers = [Path(folder, str(number)) for number in range(loader.num_workers)]
        for each, answer in zip(_queues(loader), answers, strict=False):
            each.put(_Errand(_answer, (answer, as_noted)))
        deadline = time.monotonic() + _SECONDS_TO_ANSWER * bool(_queues(loader))
        while not all(map(Path.exists, answers)):
            if time.monotonic() > deadline:
                raise RestartError("a loader's persistent workers do not tell their state")
            time.sleep(0.01)
        return [answer.read_bytes() for answer in answers]


def put_back(loader: Any, states: list[bytes]) -> None:
    """Starting them draws a seed, which later passes do not. So a new process starts them early."""
    if any(states) and not are_running(loader):
        iter(loader)
    for each, state in zip(_queues(loader), states, strict=False):
        if state:
            each.put(_Errand(_put_back, (state,)))


def _queues(loader: Any) -> list[Any]:
    return getattr(loader._iterator, "_index_queues", []) if are_running(loader) else []


def _run(act: Callable[..., object], arguments: tuple[object, ...]) -> NoReturn:
    with suppress(Exception):  # or the worker would die. No answer comes, which is a refusal
        act(*arguments)
    raise queue.Empty  # it goes on as if there had been nothing


def _note() -> None:
    _noted.clear()
    _noted.append(pickle.dumps(Draws.of(_dataset())))


def _answer(path: Path, as_noted: bool) -> None:
    if not as_noted:
        _note()
    with drafted(path, syncs=False) as draft:
        draft.write_bytes(_noted[0])


def _put_back(state: bytes) -> None:
    _noted[:] = [state]
    pickle.loads(state).restore(_dataset())


def _dataset() -> object:
    return sys.modules["torch"].utils.data.get_worker_info().dataset
