"""The whole of each device: its limits, and who holds what the allocator has not handed out."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from memguard.measure.counters import nvml
from memguard.records import Limit
from memguard.records.observations import Cache, Card, Gauge
from memguard.records.units import MIB
from memguard.runtimes.base import DeviceCounters

_EMPTIED = 64 * MIB  # a cache that the program empties after each step has a few segments at most


class Cards:
    def __init__(self) -> None:
        self._drivers: dict[str, _Driver] = {}  # by UUID

    def read(
        self, devices: Mapping[str, DeviceCounters], *, thorough: bool = False
    ) -> dict[str, tuple[Card, list[Gauge]]]:
        shares = {}
        for uuid in {device.uuid for device in devices.values() if device.uuid}:
            on_it = [device for device in devices.values() if device.uuid == uuid]
            shares[uuid] = self._drivers.setdefault(uuid, _Driver(uuid))
            shares[uuid].read(on_it, thorough)
        return {
            name: _account(name, device, shares.get(device.uuid or ""))
            for name, device in devices.items()
        }


def _account(name: str, device: DeviceCounters, driver: _Driver | None) -> tuple[Card, list[Gauge]]:
    """The allocator's own allowance, and the card that it shares. Its cache counts as room."""
    reserved = driver.pool if driver and device.reserved is None else device.reserved
    idle = max(0, (reserved or 0) - device.in_use)
    split = min(idle, device.split or 0)
    # No other request may use the pool of a CUDA graph. Its own tensors are counted twice here.
    private = min(idle - split, device.private)
    whole = idle - split - private
    cache = Cache(whole, split, device.split is not None, device.runs_trials and whole > _EMPTIED)
    used = device.in_use + split + private
    limits = {name: Limit("device", device.capacity, used)} if device.capacity else {}
    card = Card(idle, split, setting=device.setting)
    if driver and driver.limit:
        card = replace(card, outside=driver.outside, others=driver.others)
        # A neighbour cannot end the run by filling a card on which nothing is allocated.
        if reserved:
            beside = max(0, driver.limit.used - reserved)
            limits[f"{name} card"] = replace(driver.limit, used=beside + used)
    below_peak = cache.need_of(device.peak - device.in_use - private)
    return card, [
        Gauge(k, name, limit, device.peak, below_peak, cache) for k, limit in limits.items()
    ]


class _Driver:
    """What NVML says of one card, beside the pools that this process has on it."""

    def __init__(self, uuid: str) -> None:
        self.limit: Limit | None = None
        self.outside = 0
        self.others: tuple[tuple[int, int], ...] = ()
        self.pool: int | None = None  # the least that one has which does not give its size
        self._uuid = uuid
        self._pid = os.getpid()  # as the driver knows this process
        self._beside: int | None = None  # all but the known pools, when the list was last read

    def read(self, devices: list[DeviceCounters], thorough: bool) -> None:
        self.limit = nvml.device_limit(self._uuid)
        known = sum(device.reserved or 0 for device in devices)
        # Listing the processes is the dear part, and has no news while the rest is level.
        if self.limit is None or (self.limit.used - known == self._beside and not thorough):
            return
        self._beside, sizes = self.limit.used - known, nvml.processes(self._uuid)
        # In a container the driver may give the host's ids.
        least = sum(device.reserved or device.peak for device in devices)
        fitting = [pid for pid, size in sizes.items() if size >= least]
        if self._pid not in sizes and len(fitting) == 1 and least:
            self._pid = fitting[0]
        if (own := sizes.pop(self._pid, None)) is None:
            self.others = ()
            return
        self.others = tuple(sorted(sizes.items(), key=lambda other: -other[1]))
        unsized = [device for device in devices if device.reserved is None]
        most = sum(device.capacity or own for device in unsized)
        if own - known >= most:  # any such pool was taken whole
            self.outside = own - known - most
        else:  # it grows, and has at least its peak. What is outside is taken to stay as it is
            self.outside = max(0, min(self.outside or own, own - least))
        self.pool = own - known - self.outside if len(unsized) == 1 else None
