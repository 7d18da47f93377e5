"""The shapes that a program's own state takes, saved and put back into a new set-up."""

import collections
import dataclasses
import enum
import gzip
import heapq
import itertools
import logging
import operator
import pickle
import queue
import random
import re
import sqlite3
import threading
import time
import zipfile
from contextlib import closing
from multiprocessing import Array, RawValue, Value
from pathlib import Path
from types import SimpleNamespace

import pytest

from memguard import RestartError
from memguard.integrations.restart import files
from memguard.integrations.restart.inventory import Scope
from memguard.integrations.restart.point import Point
from memguard.integrations.restart.program import Program

np = pytest.importorskip("numpy")
Stage = enum.Enum("Stage", "WARM MAIN", module=__name__)


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0
    stage: object = None


def counter():
    def count():
        nonlocal seen
        seen += 1
        return seen

    def never_bound():
        return late

    seen, count.sibling = 0, never_bound
    if seen:
        late = None
    return count


def resumed(set_up, train):
    """The state of a new set-up, after what ``train`` did to the first has been put back."""

    def begin():
        state = SimpleNamespace(x=set_up())
        return state, Scope({"state": state}, with_variables=False)

    state, scope = begin()
    program = Program(scope, {})
    train(state)
    program.save(scope, stem := Path("rank0"), ())
    stem.with_suffix(".pickle").write_bytes(pickle.dumps((None, {})))
    stem.with_suffix(".ahead").write_bytes(pickle.dumps(None))
    new, scope = begin()
    Program(scope, {}).resume(Point("", 1, [1], []), stem).put_back()
    return state, new


@pytest.fixture(autouse=True)
def _no_sources(monkeypatch):
    monkeypatch.setattr(files, "journal", type(files.journal)())
    monkeypatch.setattr("memguard.integrations.restart.sources.user_modules", list)


def nothing(_):
    """For state that the fit leaves alone."""


value = operator.attrgetter("value")
SHAPES = {  # the set-up, a step of the fit that may return a value, and what to compare
    "a closure": (counter, lambda s: s.x(), nothing),
    "slots": (Meter, lambda s: setattr(s.x, "stage", Stage.MAIN), repr),
    "new objects": (list, lambda s: s.x.append(Meter(len(s.x))), repr),
    "a heap": (lambda: [(1, "a")], lambda s: heapq.heappush(s.x, (0, "b")), repr),
    "a counter": (collections.Counter, lambda s: s.x.update([1, 1, 2]), repr),
    "a factory": (lambda: collections.defaultdict(lambda: [0]), lambda s: s.x["a"].append(1), repr),
    "a ring": (lambda: collections.deque([1], 2), lambda s: s.x.append(s.x[-1] + 1), repr),
    "a set": (lambda: {1}, lambda s: s.x.add(len(s.x) + 1), sorted),
    "numbered": (lambda: {0: 1, 1: 1}, lambda s: s.x.update({1: s.x[1] + 1}), repr),
    "a tuple": (lambda: (1, [2]), lambda s: s.x[1].append(3), repr),
    "a shuffle": (lambda: list(range(3000)), lambda s: random.Random(0).shuffle(s.x), repr),
    "an array": (lambda: np.zeros(3), lambda s: s.x.__iadd__(1).sum(), repr),
    "a generator": (lambda: np.random.default_rng(0), lambda s: s.x.random(), nothing),
    "a count": (itertools.count, lambda s: next(s.x), nothing),
    "an iterator": (lambda: iter([1, 2, 3]), lambda s: next(s.x), nothing),
    "a queue": (queue.Queue, lambda s: (s.x.put(1), s.x.qsize()), nothing),
    "a shared value": (lambda: Value("i"), lambda s: setattr(s.x, "value", s.x.value + 1), value),
    "a raw one": (lambda: RawValue("d"), lambda s: setattr(s.x, "value", s.x.value + 1), value),
    "a shared array": (lambda: Array("d", 2), lambda s: s.x.__setitem__(1, s.x[1] + 1), list),
    "a shared time": (lambda: Value("d", time.time()), nothing, value),
    "tools": (lambda: [threading.Lock(), logging.getLogger(), re.compile("a")], nothing, len),
    "the time": (lambda: {"began": time.time(), "name": f"run{time.time_ns()}"}, nothing, len),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_new_process_goes_on_as_the_old_one_would(shape):
    set_up, step, show = SHAPES[shape]
    old, new = resumed(set_up, step)
    assert step(new) == step(old)
    assert re.sub("0x\\w+", "", str(show(new.x))) == re.sub("0x\\w+", "", str(show(old.x)))


def test_a_table_in_another_order_is_refused():
    orders = iter([{"cat": 0, "dog": 1}, {"dog": 0, "cat": 1}])
    with pytest.raises(RestartError, match=r"the set-up gave another state\.x"):
        resumed(orders.__next__, nothing)


@pytest.mark.parametrize(("opening", "mode"), [(gzip.open, "wt"), (zipfile.ZipFile, "w")])
def test_a_stream_that_cannot_be_continued_is_refused_while_it_is_open(opening, mode):
    with opening("rows", mode) as stream, pytest.raises(RestartError, match="is open for writing"):
        resumed(lambda: stream, nothing)
    resumed(lambda: stream, nothing)


def test_rows_that_are_not_committed_are_not_left_behind():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table scores(score)")
        with pytest.raises(RestartError, match=r"state\.x has changes that are not committed"):
            resumed(lambda: database, lambda s: s.x.execute("insert into scores values (1)"))


def test_a_tensors_hook_is_the_set_ups_to_register():
    torch = pytest.importorskip("torch")

    def hooked():
        weight = torch.ones(2, requires_grad=True)
        weight.register_hook(lambda gradient: 2 * gradient)
        return weight

    _, new = resumed(hooked, lambda s: s.x.sum().backward())
    assert new.x.grad.tolist() == [2, 2]
    with pytest.raises(RestartError, match=r"changed the hooks of state\.x"):
        resumed(hooked, lambda s: s.x.register_hook(lambda gradient: 0 * gradient))


def test_a_later_hook_does_not_replace_one_that_was_put_back(monkeypatch):
    torch = pytest.importorskip("torch")

    def in_a_new_process():
        monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
        return torch.nn.Identity()

    def add_one(state):
        state.x.register_forward_hook(lambda _module, _inputs, output: output + 1)

    _, new = resumed(in_a_new_process, add_one)
    add_one(new)
    assert new.x(0) == 2
