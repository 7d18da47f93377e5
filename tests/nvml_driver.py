"""A stand-in for the pynvml module."""

import sys
from types import SimpleNamespace

from memguard.measure.counters import nvml


class Driver:
    """A device's memory is (total, free), a function that returns that, or None if refused."""

    class NVMLError(Exception):
        pass

    def __init__(self, devices, processes=dict):
        self.devices, self.processes = devices, processes
        self.inits = self.listings = 0

    def nvmlInit(self):
        self.inits += 1
        if not self.devices:
            raise self.NVMLError("Driver Not Loaded")

    def nvmlSystemGetDriverVersion(self):
        return "580.65"

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid not in self.devices:
            raise self.NVMLError("Not Found")
        return uuid

    def nvmlDeviceGetMemoryInfo(self, handle):
        if (memory := self.devices[handle]) is None:
            raise self.NVMLError("Insufficient Permissions")
        total, free = memory() if callable(memory) else memory
        return SimpleNamespace(total=total, free=free)

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        self.listings += 1
        return [SimpleNamespace(pid=pid, usedGpuMemory=n) for pid, n in self.processes().items()]

    def nvmlDeviceGetGraphicsRunningProcesses(self, handle):
        raise self.NVMLError("Not Supported")


def card_of(total, processes, uuid="GPU-aa"):
    """One card, filled by what ``processes()`` returns: bytes by process id."""
    return Driver({uuid: lambda: (total, total - sum(processes().values()))}, processes)


def forget():
    nvml._nvml.cache_clear()
    nvml._handle.cache_clear()


def install(monkeypatch, driver):
    """Call ``forget`` once the test is over."""
    forget()
    monkeypatch.setitem(sys.modules, "pynvml", driver)
    return driver
