"""Pinned memory, on a stand-in for torch's allocator that takes shared pages as the driver does."""

import mmap
import sys
import weakref
from collections import defaultdict

import pytest

import memguard
from memguard.records.units import KIB, MIB
from tests.findings import the_finding

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads RssShmem")


class Allocator:
    """Blocks are rounded up to a power of two, written at once, and never given back."""

    def __init__(self):
        self.addresses, self.free = set(), defaultdict(list)
        self.owned = self.active = 0

    def tensor(self, size):
        rounded = 1 << (size - 1).bit_length()
        if not self.free[rounded]:
            self.owned += rounded
            self.free[rounded].append(mmap.mmap(-1, rounded, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        block = self.free[rounded].pop()
        tensor = torch.frombuffer(block, dtype=torch.uint8, count=size)
        self.addresses.add(tensor.data_ptr())
        self.active += rounded
        weakref.finalize(tensor, self._release, block)
        return tensor

    def _release(self, block):
        self.active -= len(block)
        self.free[len(block)].append(block)

    def stats(self):
        return {
            "allocated_bytes": {"current": self.owned},
            "active_bytes": {"current": self.active},
        }


@pytest.fixture
def pin(monkeypatch):
    allocator = Allocator()
    monkeypatch.setattr(torch.cuda, "host_memory_stats_as_nested_dict", allocator.stats, False)
    monkeypatch.setattr(
        "memguard.runtimes.torch_tensors._is_pinned",
        lambda tensor: tensor.data_ptr() in allocator.addresses,
    )
    return lambda size: allocator.tensor(size)


def test_a_holder_of_pinned_tensors_is_charged_their_blocks(pin):
    kept = []
    with memguard.watch({}, log_dir=None) as guard:
        for _ in guard.epochs(range(8)):
            kept.append(pin(4 * MIB + 64 * KIB))
            guard.step()
    finding = the_finding(guard)
    assert (finding.kind, finding.holder) == ("holder-growth", "kept")
    assert finding.growth_bytes == pytest.approx(8 * MIB, rel=0.01)


def test_a_growing_cache_of_pinned_blocks_is_told_from_a_leak(pin):
    with memguard.watch({}, log_dir=None) as guard:
        for epoch in guard.epochs(range(8)):
            len([pin(16 * MIB) for _ in range(epoch + 1)])
            guard.step()
    (finding,) = (*guard.report.findings, *guard.report.notes)
    assert finding.kind == "fragmentation"
    assert finding.growth_bytes == pytest.approx(16 * MIB, rel=0.1)
    assert "pin_memory=False" in finding.help


def test_the_counters_of_torch_2_7_are_read_by_their_own_names(monkeypatch):
    from memguard.runtimes.torch import RUNTIME

    stats = {"allocated_bytes": {"current": 3}, "reserved_bytes": {"current": 8}}
    monkeypatch.setattr(torch.cuda, "host_memory_stats_as_nested_dict", stats.copy, False)
    assert RUNTIME.pinned_memory() == (3, 5)
