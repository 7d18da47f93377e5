"""A signal handler's exception is the program's, wherever in memguard the signal lands."""

import asyncio
import ctypes
import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import threading

import pytest

import memguard
from memguard.interpreter import signals
from memguard.records.units import MIB
from tests.limits import limit_above_now

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

PLACES = [
    "measure.counters.kernel.read_kernel_file",  # whose callers expect an OSError
    "measure.walk.walker.Walk.fold",
    "measure.source.program._read",
    "fixes.spill.segments._write",
    "reporting.log.writer._lines",
    "reporting.console.encodable",
]


@pytest.fixture(autouse=True)
def _as_for_users(monkeypatch):
    monkeypatch.delenv("MEMGUARD_STRICT")
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


def signal_once_in(place, monkeypatch):
    original = pkgutil.resolve_name(f"memguard.{place}")

    def signalling(*arguments):
        monkeypatch.setattr(f"memguard.{place}", original)
        signal.raise_signal(signal.SIGUSR1)
        return original(*arguments)

    monkeypatch.setattr(f"memguard.{place}", signalling)


def leak(**options):
    np, kept = pytest.importorskip("numpy"), []
    with memguard.watch(None, fix="safe", **options) as guard:
        for _ in guard.epochs(range(8)):
            kept.append(np.ones(MIB))
    return guard


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyboardInterrupt])
def test_the_exception_arrives_unchanged_and_the_handler_finds_all_as_usual(
    place, kind, monkeypatch, recwarn
):
    torch, error, found = pytest.importorskip("torch"), kind("mine"), []

    def state():
        enabled = torch._C._is_torch_function_enabled()
        return gc.isenabled(), enabled, sys.getswitchinterval(), signal.getsignal(signal.SIGUSR1)

    def handler(*_):
        found.append(state())
        raise error

    signal.signal(signal.SIGUSR1, handler)
    usual = state()
    signal_once_in(place, monkeypatch)
    with pytest.raises(kind) as caught:
        leak()
    assert (caught.value, error.__context__) == (error, None)
    assert [*found, state()] == [usual, usual]
    assert not [w for w in recwarn if w.category is memguard.MemGuardWarning]


def test_a_handler_can_end_a_save_that_hangs(monkeypatch):
    def handler(*_):
        raise TimeoutError

    def hangs(*_):
        signal.raise_signal(signal.SIGUSR1)
        pytest.fail("the handler was put off")

    signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr("memguard.loop.controls.save_loop_state", hangs)
    kept, limit = [], limit_above_now(400 * MIB)
    with (  # noqa: PT012
        pytest.raises(TimeoutError),
        memguard.watch(None, on_limit="stop", memory_limit=limit) as guard,
    ):
        for _ in range(20):
            kept.append(b"x" * 40 * MIB)
            guard.step()


def test_an_exception_that_another_thread_sends(monkeypatch):
    class Cancelled(Exception):
        def __str__(self):
            return "cancelled"

    def send(*_):
        thread = ctypes.c_ulong(threading.get_ident())
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Cancelled))
        for _ in range(100):
            pass

    monkeypatch.setattr("memguard.measure.walk.walker.Walk.fold", send)
    with pytest.raises(Cancelled):
        leak()
    assert gc.isenabled()


def test_a_second_ctrl_c_does_not_wait(request):
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job's is off
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    steps = []
    with pytest.raises(KeyboardInterrupt), signals.deferred():  # noqa: PT012
        for step in range(3):
            signal.raise_signal(signal.SIGINT)
            steps.append(step)
    assert steps == [0]


def test_every_pending_handler_runs_though_the_first_raises():
    calls, before = [], signal.signal(signal.SIGUSR2, lambda *_: calls.append("second"))
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), signals.deferred():  # noqa: PT012
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, before)
    assert calls == ["second"]


def test_asyncio_hears_of_a_signal_once():
    async def main():
        heard = []
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.append, 1)
        with signals.deferred():
            signal.raise_signal(signal.SIGUSR1)
        await asyncio.sleep(0.05)
        return heard

    assert asyncio.run(main()) == [1]


def test_a_native_handler_on_top_of_pythons_stays(tmp_path):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        leak()
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "stack").read_text()
