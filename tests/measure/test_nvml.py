import sys
import warnings

import pytest

from memguard.measure.counters import nvml
from memguard.records import Limit
from tests import nvml_driver


@pytest.fixture(autouse=True)
def fresh_process():
    nvml_driver.forget()
    yield
    nvml_driver.forget()


@pytest.fixture
def install(monkeypatch):
    return lambda *facts: nvml_driver.install(monkeypatch, nvml_driver.Driver(*facts))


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
    assert nvml.processes("zz") == {}


def test_memory_is_read_afresh_from_a_driver_started_once(install):
    driver = install({"GPU-aa": (80, 70)})
    assert nvml.device_limit("aa").used == 10
    driver.devices["GPU-aa"] = (80, 20)
    assert nvml.device_limit("aa").used == 60
    assert driver.inits == 1


def test_a_process_whose_size_the_driver_withholds_is_left_out(install):
    install({"GPU-aa": (80, 70)}, lambda: {1: 10, 2: None})
    assert nvml.processes("aa") == {1: 10}


def test_a_missing_driver_is_asked_for_once(install):
    driver = install({})
    assert nvml.device_limit("aa") is nvml.device_limit("bb") is nvml.driver_version() is None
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
        assert nvml.processes("GPU-aa") == {}
    assert capfd.readouterr() == ("", "")
