"""Device counters are read without starting a device or resetting anything."""

import types
from contextlib import contextmanager

import pytest

import memguard
from memguard.records.units import MIB
from memguard.runtimes import cuda_driver
from memguard.runtimes.base import DeviceCounters
from tests.programs import result_of, write_program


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
    from memguard.runtimes import torch_devices

    def install(backend, kind="cuda"):
        monkeypatch.setattr(torch_devices, "_mps_started", lambda: False)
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
def test_only_the_devices_in_use_are_read(torch_with, kind):
    backend = Backend(started=True)
    runtime = torch_with(backend, kind)

    assert {n: each[:5] for n, each in runtime.devices().items()} == {
        f"{kind}:1": (10, 30, 20, 100, "ab-12")
    }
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


def test_a_card_with_a_context_and_no_tensor_is_watched(torch_with, monkeypatch):
    monkeypatch.setattr("torch._C._cuda_hasPrimaryContext", lambda index: True, raising=False)
    assert list(torch_with(Backend(started=True)).devices()) == ["cuda:0", "cuda:1"]


def test_private_pools_are_added_up(torch_with):
    class WithGraphs(Backend):
        def memory_stats_as_nested_dict(self, index):
            pool = {"all": {"current": 8, "peak": 9}}
            pools = {(0, 1): pool, (0, 2): pool}
            return {"reserved_bytes": pool, "reserved_bytes_by_private_pools": pools}

    assert torch_with(WithGraphs(started=True)).devices()["cuda:0"].private == 16


@pytest.mark.parametrize(
    ("settings", "allocator", "split", "advice"),
    [
        ("", "native", 0, "PYTORCH_ALLOC_CONF=expandable_segments:True"),
        (
            "expandable_segments:False, roundup_power2_divisions:[256:1,>:2]",
            "native",
            0,
            "PYTORCH_ALLOC_CONF=roundup_power2_divisions:[256:1,>:2],expandable_segments:True",
        ),
        ("expandable_segments:True", "native", None, ""),
        ("", "cudaMallocAsync", None, ""),
    ],
)
def test_only_a_setting_that_is_not_on_is_advised(
    torch_with, monkeypatch, settings, allocator, split, advice
):
    backend = Backend(started=True)
    backend.get_allocator_backend = lambda: allocator
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setattr(
        "torch._C._accelerator_getAllocatorSettings", lambda: settings, raising=False
    )
    device = torch_with(backend).devices()["cuda:1"]
    assert (device.split, device.setting) == (split, advice)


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
        "gpu:0": DeviceCounters(1, None, 2),
        "gpu:1": DeviceCounters(3, None, 4),
    }
    monkeypatch.setattr(runtime, "_started", lambda: False)
    assert (runtime.RUNTIME.devices(), runtime.RUNTIME.pool()) == ({}, (0, 0))


def test_the_size_of_each_of_tensorflows_pools_can_be_read():
    tf = pytest.importorskip("tensorflow")
    from tensorflow.python.client import device_lib

    from memguard.runtimes.tensorflow import pool_sizes

    tf.constant(0)
    assert pool_sizes()["CPU:0"] == device_lib.list_local_devices()[0].memory_limit > 0


@pytest.mark.parametrize(("ratio", "limit"), [("", 170), ("0.5", 50), ("0.0", None)])
def test_the_limit_of_mps_is_its_high_watermark(torch_with, monkeypatch, ratio, limit):
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
    runtime = torch_with(Backend(started=False))
    mps = types.SimpleNamespace(
        current_allocated_memory=lambda: 1,
        driver_allocated_memory=lambda: 2,
        recommended_max_memory=lambda: 100,
    )
    monkeypatch.setattr("torch.mps", mps)
    monkeypatch.setattr("memguard.runtimes.torch_devices._mps_started", lambda: True)
    assert runtime.devices() == {"mps:0": DeviceCounters(1, 2, 0, limit)}


def test_jax_accelerators_are_read_and_its_cpu_is_not(monkeypatch):
    jax = pytest.importorskip("jax")
    from memguard.runtimes.jax import RUNTIME

    def device(platform, number, stats):
        return types.SimpleNamespace(platform=platform, id=number, memory_stats=lambda: stats)

    jax.devices()
    stats = {"bytes_in_use": 1, "peak_bytes_in_use": 2, "bytes_limit": 9}
    devices = [device("cpu", 0, stats), device("gpu", 0, None), device("gpu", 1, stats)]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)

    assert RUNTIME.devices() == {"gpu:1": DeviceCounters(1, None, 2, 9)}


@pytest.mark.parametrize(("largest", "split"), [(0, None), (-1, None), (25, 5)])
def test_jax_gives_its_pool_its_card_and_perhaps_its_largest_block(monkeypatch, largest, split):
    jax = pytest.importorskip("jax")
    from memguard.runtimes import jax as runtime

    stats = {"bytes_in_use": 10, "peak_bytes_in_use": 20, "bytes_limit": 90, "pool_bytes": 40}
    stats["largest_free_block_bytes"] = largest
    device = types.SimpleNamespace(
        platform="gpu", id=9, local_hardware_id=1, memory_stats=stats.copy
    )
    jax.devices()
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(runtime, "uuid_of", {1: "ab-12"}.get)

    assert runtime.RUNTIME.devices() == {"gpu:9": DeviceCounters(10, 40, 20, 90, "ab-12", split)}


def test_a_cards_uuid_comes_from_the_driver_that_is_loaded(monkeypatch):
    def get(device, ordinal):
        device._obj.value = ordinal + 1
        return 101 * (ordinal > 1)  # CUDA_ERROR_INVALID_DEVICE

    def get_uuid(uuid, device):
        uuid.raw = bytes([device.value] * 16)
        return 0

    driver = types.SimpleNamespace(cuDeviceGet=get, cuDeviceGetUuid_v2=get_uuid)
    monkeypatch.setattr(cuda_driver.ctypes, "CDLL", lambda name, mode: driver)
    uuid_of = cuda_driver.uuid_of.__wrapped__
    assert (uuid_of(1), uuid_of(2)) == ("02020202-0202-0202-0202-020202020202", None)


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["1", "0"])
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
