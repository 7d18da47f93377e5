"""Errors that mean memory ran out only sometimes, or that say whose memory it was."""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

import memguard
from memguard.guard.post_mortem import is_unexplained
from memguard.interpreter.memory_errors import failure_of
from memguard.measure.source.statement import may_go_on, names_at
from memguard.records.scene import Shortage
from memguard.records.units import GIB
from memguard.runtimes.base import DeviceCounters
from tests.programs import write_program

NO_ENGINE = "GET was unable to find an engine to execute this computation"
ON = "OOM when allocating tensor on /job:localhost/replica:0/task:0/device:"


def from_tensorflow(name, message):
    error = type(name, (Exception,), {"__module__": "tensorflow.python.framework.errors_impl"})()
    error._message = message
    return error


def exhausted(message):
    return from_tensorflow("ResourceExhaustedError", message)


@pytest.mark.parametrize(
    ("error", "death", "card"),
    [
        (RuntimeError(NO_ENGINE), Shortage.AMBIGUOUS, None),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), Shortage.AMBIGUOUS, None),
        (from_tensorflow("NotFoundError", "No algorithm worked!"), Shortage.AMBIGUOUS, None),
        (ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer"), Shortage.DEVICE, None),
        (ValueError("the reader is out of memory slots"), None, None),
        (
            RuntimeError("CUDA out of memory. GPU 3 has a total capacity of 8 GiB"),
            Shortage.DEVICE,
            3,
        ),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), Shortage.HOST, None),
        (exhausted(f"{ON}GPU:1 by allocator GPU_1_bfc"), Shortage.DEVICE, 1),
        (exhausted(f"{ON}GPU:0 by allocator gpu_host_bfc"), Shortage.HOST, None),
        (exhausted(f"{ON}CPU:0 by allocator mklcpu"), Shortage.HOST, None),
        (exhausted("ckpt.tmp; No space left on device"), None, None),
    ],
)
def test_what_an_error_says(error, death, card):
    failure, _ = failure_of(error) or (None, None)
    assert (failure and failure.shortage, failure and failure.card) == (death, card)


def test_tensorflows_real_error_on_the_host():
    tf = pytest.importorskip("tensorflow")
    with pytest.raises(tf.errors.ResourceExhaustedError) as caught, tf.device("CPU:0"):
        tf.ones([2**50])
    assert failure_of(caught.value)[0].shortage is Shortage.HOST


def die(monkeypatch, error, *gibibytes):
    cards = {
        f"gpu:{n}": DeviceCounters(u * GIB, u * GIB, 0, 20 * GIB) for n, u in enumerate(gibibytes)
    }
    monkeypatch.setattr("memguard.measure.counters.reader.device_counters", lambda *_: cards)
    with pytest.raises(type(error)), memguard.watch(SimpleNamespace()) as guard:  # noqa: PT012
        for _ in range(3):
            guard.step()
        raise error
    return guard.report.outcome, guard.report.death


@pytest.mark.parametrize(("used", "outcome"), [(19, "out of memory"), (5, "failed")])
def test_an_ambiguous_error_counts_only_when_room_was_short(monkeypatch, used, outcome):
    assert die(monkeypatch, RuntimeError(NO_ENGINE), 1, used)[0] == outcome


def test_the_figures_are_those_of_the_device_that_the_error_names(monkeypatch):
    _, on_card = die(monkeypatch, exhausted(f"{ON}GPU:1 by allocator GPU_1_bfc"), 19, 7)
    _, on_host = die(monkeypatch, exhausted(f"{ON}CPU:0 by allocator cpu"), 19, 7)
    assert (on_card.device, on_card.limit.used) == ("gpu:1", 7 * GIB)
    assert on_host.device == "cpu"


def test_a_death_in_code_that_torch_generated_is_put_at_the_user_s_line():
    torch = pytest.importorskip("torch")
    traced = torch.fx.symbolic_trace(lambda x: x.repeat(2**50))
    with pytest.raises(RuntimeError), memguard.watch(None) as guard:
        traced(torch.ones(1))
    assert guard.report.death.location.startswith(__file__)


def test_a_handler_inside_a_case_is_seen():
    program = write_program("""
        match mode:
            case "search":
                try:
                    fit(batch)
                except MemoryError:
                    batch //= 2
    """)
    line = Path(program).read_text().splitlines().index("            fit(batch)") + 1
    assert may_go_on(str(program), line, {"MemoryError"}, only_to_retry=False)
    assert names_at(str(program), line)[0] == {"fit", "batch"}


class Archive:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        raise RuntimeError("unexpected position")


def test_an_error_from_cleaning_up_does_not_hide_the_lack_of_memory():
    with pytest.raises(RuntimeError) as caught, Archive():
        raise MemoryError
    assert failure_of(caught.value)[0].shortage is Shortage.HOST


def test_an_error_in_a_handler_is_its_own():
    error = KeyError()
    error.__context__ = MemoryError()
    assert failure_of(error) is None


def test_a_later_error_at_the_address_of_an_explained_one_is_not_taken_for_it():
    error = MemoryError()
    with pytest.raises(MemoryError), memguard.watch(None):
        raise error
    assert not is_unexplained(error)
    with pytest.raises(MemoryError):
        raise error.with_traceback(None)
    assert is_unexplained(error)
