"""Other threads go on as if nobody were looking."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

import pytest

from memguard.interpreter import turns
from memguard.measure.walk.tracked import list_tracked
from tests.measure.walking import MIB, census_of
from tests.programs import TORCH, result_of

needs_gil = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="nothing holds threads up"
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_busy_threads_with_a_very_short_switch_interval(seed):
    result = result_of(Path(__file__).with_name("busy_threads.py"), seed, 3, preload=TORCH)
    assert result["errors"] == []
    assert "kept" in result["holders"]
    assert result["switch_interval"] == 1e-6


@pytest.fixture
def in_backward():
    """Another thread waits in the middle of a backward pass."""
    torch = pytest.importorskip("torch")
    arrived, released = threading.Event(), threading.Event()
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: arrived.set() or released.wait() and None)  # noqa: RUF021
    thread = threading.Thread(target=(2 * leaf).backward)
    thread.start()
    arrived.wait()
    yield torch
    released.set()
    thread.join()


def test_what_backward_frees_is_not_read_while_any_thread_is_in_it(in_backward):
    model = in_backward.nn.Linear(512, 512)
    model.weight.grad = in_backward.ones(512, 512)
    held = in_backward.ones(MIB, requires_grad=True).exp().sum()

    census = census_of(held, model=model)

    assert census.breakdown["cpu"].gradients == 0
    assert not census.holdings["held",].sized
    assert "autograd may have been running" in census.skipped[0]


@pytest.mark.recent_torch
def test_it_is_read_beside_a_thread_that_does_other_things():
    torch = pytest.importorskip("torch")
    held, released = torch.ones(MIB, requires_grad=True).exp().sum(), threading.Event()
    thread = threading.Thread(target=released.wait)
    thread.start()
    census = census_of(held)
    released.set()
    thread.join()

    assert census.holdings["held",].size == pytest.approx(8 * MIB, rel=0.01)
    assert census.skipped == ()


def test_a_tuple_that_is_being_built_is_never_listed():
    def items():
        yield []
        listed.extend(list_tracked(10_000, young_only=False)[0])
        yield from range(20)

    listed = []
    assert len(tuple(items())) == 21
    assert listed


@needs_gil
def test_no_other_thread_runs_during_a_walk_of_a_model_and_its_graph():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(8) for _ in range(50)))
    model(torch.ones(2, 8)).sum().backward()
    held, ticks, stop = [model(torch.ones(2, 8)), torch.ones(9).numpy()], [0], threading.Event()

    def tick():
        while not stop.wait(1e-5):
            ticks[0] += 1

    census_of(held, model=model)  # imports the runtimes
    thread = threading.Thread(target=tick)
    thread.start()
    with turns.take_turn("test"):
        before = ticks[0]
        census_of(held, model=model, garbage=True)
        during = ticks[0] - before
    stop.set()
    thread.join()
    assert during == 0


def test_a_turn_that_has_run_out_is_shared(monkeypatch):
    monkeypatch.setattr(turns, "_AMPLE", 0.01)
    interval = sys.getswitchinterval()
    with turns.take_turn("test") as turn:
        assert sys.getswitchinterval() > interval
        time.sleep(0.02)
        turn.share_if_over()
        assert sys.getswitchinterval() == interval


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_turn_has_its_collector():
    interval = sys.getswitchinterval()
    with turns.take_turn("test"):
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() and sys.getswitchinterval() == interval else 1)
    assert os.waitpid(child, 0)[1] == 0
