"""Capturing allocations, and naming what is behind them."""

import ctypes
import sys
import threading
import time

import pytest

from memguard.analysis.kinds.native_advice import Signs, Trace, pointer_of
from memguard.measure.native import capture
from memguard.measure.native.capture import CannotTraceError, Capture, Frame, Stack
from memguard.measure.native.libraries import allocator_of
from memguard.measure.native.lines import gaining_lines
from memguard.records.units import MIB

BACKWARD = Frame("backward", "/lib/site-packages/torch/graph.py", 9)
FIT, DECODE = Frame("main", "train.py", 40), Frame("decode", "train.py", 7)


def test_a_capture_has_the_lines_of_the_frames_that_started_it():
    pytest.importorskip("memray")
    strdup, text = ctypes.CDLL(None).strdup, b"x" * MIB
    running = Capture(30, symbols=False)
    try:
        line = (strdup(text), sys._getframe().f_lineno)[1]
        running.stop()
        (stacks,) = capture.read([running])
    finally:
        running.discard()
    leak = max(gaining_lines(stacks, [], (), mappings=False), key=lambda each: each.gain)
    assert (leak.frame.file, leak.frame.line) == (__file__, line)
    assert leak.gain == pytest.approx(MIB, rel=0.01)


def test_a_capture_that_nobody_stops_ends_by_itself():
    pytest.importorskip("memray")
    running, deadline = Capture(0.01, symbols=False), time.monotonic() + 20
    while threading.getprofile() and time.monotonic() < deadline:
        time.sleep(0.01)
    has_ended = threading.getprofile() is None
    running.discard()
    assert has_ended


def test_another_profiler_keeps_its_hook():
    pytest.importorskip("memray")
    sys.setprofile(hook := lambda *_: None)
    try:
        with pytest.raises(CannotTraceError, match="another profiler"):
            Capture(1, symbols=False)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)


def test_what_each_step_replaces_is_no_gain_and_the_call_of_fit_is_no_line():
    def stacks(leaked, cached):
        sizes = {(BACKWARD, FIT): 90 * MIB + cached, (DECODE, FIT): leaked}
        return [Stack(size, False, list(frames), []) for frames, size in sizes.items()]

    lines = gaining_lines(stacks(9 * MIB, 5), stacks(MIB, 0), {("train.py", 40)}, mappings=False)
    found = {(line.frame, line.is_the_programs, line.gain) for line in lines}
    assert found == {(DECODE, True, 8 * MIB), (BACKWARD, False, 5)}


@pytest.mark.parametrize(
    ("functions", "expected"),
    [
        (["operator new(unsigned long)", "void dnnl::a<std::b<int> >(int)"], ("dnnl::a", "oneDNN")),
        (["std::vector<int>::grow(long)", "mine::Pool::take()"], ("mine::Pool::take", "")),
        (["<unknown>", "PyObject_Malloc", "run_mod"], ("", "")),
    ],
)
def test_the_allocator_is_the_first_function_that_is_no_plumbing(functions, expected):
    assert allocator_of([Frame(name, "<unknown>", 0) for name in functions]) == expected


@pytest.mark.parametrize(
    ("counts", "is_named"),
    [([4, 6, 8, 10], True), ([4, 20, 20, 20], False), ([4, 9, 4, 9, 4, 9], False)],
)
def test_only_a_count_that_keeps_rising_is_a_sign(counts, is_named):
    assert (
        "threads rose" in pointer_of(Signs(counts={"threads": counts}), None).evidence
    ) is is_named


def test_shapes_are_blamed_only_if_they_vary_and_no_trace_speaks_against_it():
    def remedy(shapes, trace=None):
        return pointer_of(Signs(shapes={"the batch": shapes}), trace).remedy

    assert "pad" in remedy(9)
    assert "pad" in remedy(9, Trace(MIB, library="oneDNN"))
    assert "pad" not in remedy(2)
    assert "pad" not in remedy(9, Trace(MIB, "train.py:7", library="libjpeg.so"))
