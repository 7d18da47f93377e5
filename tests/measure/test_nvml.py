import sys
import warnings
from types import SimpleNamespace

import pytest

from memguard.measure.counters import nvml
from memguard.records import Limit


class Driver:
    """Stands in for the pynvml module. A device's memory is (total, free), or None if refused."""

    class NVMLError(Exception):
        pass

    def __init__(self, devices):
        self.devices = devices
        self.inits = 0

    def nvmlInit(self):
        self.inits += 1
        if not self.devices:
            raise self.NVMLError("Driver Not Loaded")

    def nvmlDeviceGetCount(self):
        return sum(uuid.startswith("GPU-") for uuid in self.devices)

    def nvmlDeviceGetHandleByIndex(self, index):
        return list(self.devices)[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid not in self.devices:
            raise self.NVMLError("Not Found")
        return uuid

    def nvmlDeviceGetMemoryInfo(self, handle):
        if self.devices[handle] is None:
            raise self.NVMLError("Insufficient Permissions")
        total, free = self.devices[handle]
        return SimpleNamespace(total=total, free=free)


@pytest.fixture(autouse=True)
def fresh_process():
    def forget():
        for cached in (nvml._nvml, nvml._handle, nvml._sole_handle):
            cached.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def install(monkeypatch):
    def install(devices):
        driver = Driver(devices)
        monkeypatch.setitem(sys.modules, "pynvml", driver)
        return driver

    return install


@pytest.mark.parametrize("uuid", ["GPU-bb", "bb"])
def test_a_device_is_found_by_uuid_with_or_without_its_prefix(install, uuid):
    install({"GPU-aa": (80, 70), "GPU-bb": (40, 10)})
    assert nvml.device_limit(uuid) == Limit("device", total=40, used=30)


@pytest.mark.parametrize("uuid", ["MIG-cc", "cc"])
def test_a_mig_instance_has_its_own_limit(install, uuid):
    install({"GPU-aa": None, "MIG-cc": (10, 9)})
    assert nvml.device_limit(uuid) == Limit("device", total=10, used=1)


def test_a_refused_query_or_an_unknown_device_gives_no_limit(install):
    install({"GPU-aa": None})
    assert nvml.device_limit("aa") is None
    assert nvml.device_limit("zz") is None
    assert nvml.sole_device_limit() is None


def test_memory_is_read_afresh_from_a_driver_started_once(install):
    driver = install({"GPU-aa": (80, 70)})
    assert nvml.device_limit("aa").used == 10
    driver.devices["GPU-aa"] = (80, 20)
    assert nvml.device_limit("aa").used == nvml.sole_device_limit().used == 60
    assert driver.inits == 1


def test_there_is_no_sole_device_among_two(install):
    install({"GPU-aa": (80, 70), "GPU-bb": (80, 70)})
    assert nvml.sole_device_limit() is None


def test_a_missing_driver_is_asked_for_once(install):
    driver = install({})
    assert nvml.device_limit("aa") is nvml.device_limit("bb") is nvml.sole_device_limit() is None
    assert driver.inits == 1


def test_a_missing_module_gives_no_limit(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvml.device_limit("aa") is None


def test_the_real_module_is_silent_without_a_driver(capfd):
    pytest.importorskip("pynvml")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if nvml._nvml() is not None:
            pytest.skip("this machine has an NVIDIA driver")
        assert nvml.device_limit("GPU-aa") is None
        assert nvml.sole_device_limit() is None
    assert capfd.readouterr() == ("", "")
