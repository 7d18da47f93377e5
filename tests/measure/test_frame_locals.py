import gc
import sys
import threading
import weakref

import pytest

from memguard.measure.walk import frame_locals
from memguard.measure.walk.frame_locals import locals_readable, read_generator, read_locals


class Value:
    pass


def callers_locals():
    return read_locals(sys._getframe(1))


def test_this_interpreter_is_readable():
    assert locals_readable()


def test_arguments_cells_and_free_variables_are_read_by_name():
    free = "free"

    def function(plain, captured, *rest, keyword=4, **options):
        cell = free.upper()
        (lambda: (captured, cell))()
        return callers_locals()

    assert function(1, 2, 3, extra=5) == {
        "plain": 1,
        "captured": 2,
        "rest": (3,),
        "keyword": 4,
        "options": {"extra": 5},
        "cell": "FREE",
        "free": "free",
    }


def test_unbound_names_are_left_out():
    def function():
        deleted = 1
        del deleted
        seen = callers_locals()
        late_cell = 2
        return seen, lambda: late_cell

    assert function()[0] == {}


def test_a_variable_whose_value_is_a_cell_stays_a_cell():
    def function(cell):
        return callers_locals()

    cell = (lambda: function).__closure__[0]
    assert function(cell)["cell"] is cell


def test_a_rebound_value_dies_at_once():
    state = Value()
    alive = weakref.ref(state)
    assert callers_locals()["state"] is state
    state = None
    assert alive() is None


def test_reading_leaves_no_reference_and_no_garbage():
    state = Value()
    callers_locals()
    gc.collect()
    before = sys.getrefcount(state)
    for _ in range(20):
        callers_locals()
    assert sys.getrefcount(state) == before
    assert gc.collect() == 0


def test_a_locals_dict_that_the_user_holds_is_not_rewritten():
    def function():
        rate = 1
        held = locals()
        rate = 2
        return callers_locals()["rate"], dict(held)

    if sys.gettrace():
        pytest.skip("a tracer rewrites the dict itself")
    assert function() == (2, {"rate": 1})


def test_variables_survive_under_a_tracer_that_reads_them():
    def tracer(frame, event, arg):
        len(frame.f_locals)
        return tracer

    def function():
        kept = 1
        seen = callers_locals()
        kept += 1
        return seen, kept

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        result = function()
    finally:
        sys.settrace(previous)
    assert result == ({"kept": 1}, 2)


def test_no_code_of_the_values_runs():
    class Hostile:
        def __getattribute__(self, name):
            raise AssertionError(name)

    value = Hostile()
    assert callers_locals()["value"] is value


def test_a_suspended_generator_is_read():
    def batches(size):
        seen = [size]
        yield seen

    generator = batches(3)
    next(generator)
    assert read_generator(generator, "gi_frame") == {"size": 3, "seen": [3]}
    generator.close()
    assert read_generator(generator, "gi_frame") == {}


def test_a_generator_that_this_thread_is_running_is_read():
    def batches(size):
        yield callers_locals()

    assert next(batches(3)) == {"size": 3}


@pytest.mark.parametrize("is_kept", [True, False])
def test_the_frame_of_a_generator_that_was_closed_meanwhile_gives_no_freed_object(is_kept):
    """Another thread's ``next(... for ...)`` does this while a walk holds its frames."""

    def batches():
        seen = [1, 2]
        yield sys._getframe(), len(seen)

    generator = batches()
    frame, _ = next(generator)
    generator.close()
    if not is_kept:
        del generator
    takes_its_place = [[3] for _ in range(100)]

    assert read_locals(frame) in ({}, {"seen": [1, 2]}), takes_its_place


def test_another_threads_frame_is_read_while_it_waits_and_after_it_returns():
    frames, waiting, release = [], threading.Event(), threading.Event()

    def work(history):
        frames.append(sys._getframe())
        waiting.set()
        release.wait()

    thread = threading.Thread(target=work, args=([1, 2],))
    thread.start()
    waiting.wait()
    during = read_locals(frames[0])
    release.set()
    thread.join()
    assert during["history"] == read_locals(frames[0])["history"] == [1, 2]
    frames[0].clear()
    assert read_locals(frames[0]) == {}


def test_a_module_body_has_no_function_variables():
    namespace = {"callers_locals": callers_locals}
    exec("seen = callers_locals()", namespace)
    assert namespace["seen"] == {}


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="a public API reads the frame")
def test_an_unexpected_layout_reads_nothing(monkeypatch):
    monkeypatch.setattr(frame_locals, "_INLINE_SLOTS", 0)
    monkeypatch.setattr(frame_locals, "_INTERPRETER_FRAME", 0)
    monkeypatch.setattr(frame_locals, "_reader", frame_locals._reader.__wrapped__)
    assert not locals_readable()
    assert callers_locals() == {}
