"""Device counters are read without starting a device or resetting anything."""

import types
from contextlib import contextmanager

import pytest

import memguard
from memguard.records.units import MIB
from memguard.runtimes.base import DeviceCounters
from tests.programs import first_only, result_of, write_program


class Backend:
    """Stands in for ``torch.cuda``. Calling anything that it lacks, such as a reset, fails."""

    def __init__(self, *, started):
        self.started = started
        self.identified = []
        self.emptied = 0

    def is_initialized(self):
        return self.started

    def device_count(self):
        assert self.started
        return 2

    def memory_stats(self, index):
        figures = {
            "allocated_bytes.all.current": 10,
            "allocated_bytes.all.peak": 20,
            "reserved_bytes.all.current": 30,
            "reserved_bytes.all.peak": 40,
        }
        return figures if index == 1 else dict.fromkeys(figures, 0)

    def get_device_properties(self, index):
        self.identified.append(index)
        return types.SimpleNamespace(total_memory=100, uuid="ab-12")

    def empty_cache(self):
        self.emptied += 1


@pytest.fixture
def torch_with(monkeypatch):
    torch = pytest.importorskip("torch")
    from memguard.runtimes import torch as runtime

    def install(backend, kind="cuda"):
        monkeypatch.setattr(runtime, "_mps_started", lambda: False)
        monkeypatch.setattr(torch, "cuda", Backend(started=False))
        monkeypatch.setattr(torch, kind, backend)
        return runtime.RUNTIME

    return install


def test_a_backend_that_the_program_has_not_started_is_left_alone(torch_with):
    backend = Backend(started=False)
    runtime = torch_with(backend)

    runtime.release_cache()

    assert runtime.devices() == {}
    assert (backend.identified, backend.emptied) == ([], 0)


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_only_the_devices_in_use_are_read_and_each_is_identified_once(torch_with, kind):
    backend = Backend(started=True)
    runtime = torch_with(backend, kind)

    runtime.devices()

    assert runtime.devices() == {f"{kind}:1": DeviceCounters(10, 30, 20, 100, "ab-12")}
    assert backend.identified == [1]


def test_a_reading_leaves_the_current_device_as_it_was(torch_with):
    class Selecting(Backend):
        current = 0

        def get_per_process_memory_fraction(self, index):
            self.current = index
            return 0.5

        @contextmanager
        def device(self, index):
            before, self.current = self.current, index
            yield
            self.current = before

    backend = Selecting(started=True)

    assert torch_with(backend).devices()["cuda:1"].capacity == 50
    assert backend.current == 0


@pytest.mark.parametrize(("leak", "fails_from"), [(0, 0), (MIB, 0), (MIB, 3)])
def test_an_unreadable_device_is_named_once_and_costs_only_the_all_clear(
    torch_with, capsys, leak, fails_from
):
    class Pluggable(Backend):
        def memory_stats(self, index):
            if index == 0 and len(kept) >= fails_from:
                raise RuntimeError("this allocator does not support statistics")
            return super().memory_stats(1) | {"allocated_bytes.all.current": 1}

    kept = []
    torch_with(Pluggable(started=True))

    with pytest.warns(memguard.MemGuardWarning) as heard, memguard.watch({}) as guard:  # noqa: PT031
        for _ in guard.epochs(range(8)):
            kept.append(bytearray(leak))
            guard.step()

    (words,) = [str(w.message) for w in heard if w.category is memguard.MemGuardWarning]
    assert "cuda:0 cannot be read (RuntimeError)" in words
    assert "cuda:1" in guard.report.samples[-1].memory
    assert [finding.holder for finding in guard.report.findings] == ["kept"] * bool(leak)
    assert "no leak found" not in capsys.readouterr().err + str(guard.report)


def test_the_cache_of_a_started_backend_is_released(torch_with):
    backend = Backend(started=True)

    torch_with(backend).release_cache()

    assert backend.emptied == 1


def test_tensorflow_gpus_are_read_only_once_its_runtime_has_started(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    from memguard.runtimes import tensorflow as runtime

    tf.constant(0)
    figures = {"GPU:0": {"current": 1, "peak": 2}, "GPU:1": {"current": 3, "peak": 4}}
    monkeypatch.setattr(tf.config, "list_logical_devices", {"GPU": list(figures)}.get)
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", figures.get)

    assert runtime.RUNTIME.devices() == {
        "gpu:0": DeviceCounters(1, 1, 2),
        "gpu:1": DeviceCounters(3, 3, 4),
    }
    monkeypatch.setattr(runtime, "_started", lambda: False)
    assert (runtime.RUNTIME.devices(), runtime.RUNTIME.pool()) == ({}, (0, 0))


def test_the_size_of_each_of_tensorflows_pools_can_be_read():
    tf = pytest.importorskip("tensorflow")
    from tensorflow.python.client import device_lib

    from memguard.runtimes.tensorflow import pool_sizes

    tf.constant(0)
    assert pool_sizes()["CPU:0"] == device_lib.list_local_devices()[0].memory_limit > 0


def test_mps_has_its_recommended_maximum_for_a_limit_and_no_peak(torch_with, monkeypatch):
    runtime = torch_with(Backend(started=False))
    mps = types.SimpleNamespace(
        current_allocated_memory=lambda: 1,
        driver_allocated_memory=lambda: 2,
        recommended_max_memory=lambda: 9,
    )
    monkeypatch.setattr("torch.mps", mps)
    monkeypatch.setattr("memguard.runtimes.torch._mps_started", lambda: True)
    assert runtime.devices() == {"mps:0": DeviceCounters(1, 2, 0, 9)}


def test_jax_accelerators_are_read_and_its_cpu_is_not(monkeypatch):
    jax = pytest.importorskip("jax")
    from memguard.runtimes.jax import RUNTIME

    def device(platform, number, stats):
        return types.SimpleNamespace(platform=platform, id=number, memory_stats=lambda: stats)

    jax.devices()
    stats = {"bytes_in_use": 1, "peak_bytes_in_use": 2, "bytes_limit": 9}
    devices = [device("cpu", 0, stats), device("gpu", 0, None), device("gpu", 1, stats)]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)

    assert RUNTIME.devices() == {"gpu:1": DeviceCounters(1, 1, 2, 9)}


@pytest.mark.parametrize("onednn", first_only("1", "0"))
def test_tensorflow_is_not_started_and_its_host_tensors_move_the_counters(onednn):
    """With oneDNN they come from a pool, which they first enlarge and then only refill."""
    pytest.importorskip("tensorflow")
    program = write_program(
        """
        import json, tensorflow as tf
        from memguard.measure.counters.reader import Counters

        counters = Counters(None)
        counters.read()
        tf.config.threading.set_intra_op_parallelism_threads(1)  # raises once it has started

        def tensors():
            return [tf.ones(2**18) for _ in range(16)]

        def rise():
            before = counters.read(insist=True)
            kept = tensors()
            return counters.read(insist=True).memory["cpu"].in_use - before.memory["cpu"].in_use

        tf.ones(1)
        print(json.dumps([rise(), rise()]))
        """
    )

    rises = result_of(program, TF_ENABLE_ONEDNN_OPTS=onednn)
    assert rises == pytest.approx([16 * MIB] * 2, rel=0.1)


def test_reading_counters_does_not_start_jax():
    pytest.importorskip("jax")
    program = write_program(
        """
        import json, jax
        from jax._src import xla_bridge
        from memguard import runtimes

        devices = [name for runtime in runtimes.loaded() for name in runtime.devices()]
        print(json.dumps([devices, xla_bridge.backends_are_initialized()]))
        """
    )

    assert result_of(program) == [[], False]
