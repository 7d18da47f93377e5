import gc
import sys

import pytest

from memguard.records.units import GIB
from tests import simulated_cuda


class Card:
    """``cuda:0``, real or simulated."""

    def __init__(self, torch):
        self._torch = torch
        self._cuda = torch.cuda
        self.simulated = simulated_cuda.is_installed()
        self._original_size = self.total_memory

    @property
    def total_memory(self):
        """The size that torch reports, which ``resize`` changes only on the simulated card."""
        return self._cuda.get_device_properties(0).total_memory

    def resize(self, size):
        """Makes the card run out at ``size`` bytes. A real one keeps its size, and is capped."""
        if self.simulated:
            simulated_cuda.set_capacity(size)
        else:
            self.allow(size)

    def allow(self, size):
        """Caps this process at ``size`` bytes with ``set_per_process_memory_fraction``."""
        if not self.simulated:
            free, _ = self._cuda.mem_get_info(0)
            if free + self._cuda.memory_reserved(0) < size:
                pytest.skip(f"needs {size / GIB:.1f} GiB free on the card")
        # Half a byte more, because the allocator rounds the product down.
        fraction = min(1.0, (size + 0.5) / self.total_memory)
        self._cuda.set_per_process_memory_fraction(fraction, 0)

    def reset(self):
        if self.simulated:
            self.resize(self._original_size)
        self._cuda.set_per_process_memory_fraction(1.0, 0)
        _forget_last_failure()
        gc.collect()
        self._torch._C._cuda_clearCublasWorkspaces()  # they count as allocated
        self._cuda.empty_cache()
        self._cuda.reset_peak_memory_stats(0)
        self._cuda.reset_accumulated_memory_stats(0)


def _forget_last_failure():
    """pytest keeps it for post-mortems, and its frames hold that test's tensors."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)


@pytest.fixture
def card(request):
    """The card at its full size, with an empty cache and fresh peaks, before a test and after."""
    if request.node.get_closest_marker("gpu") is None:
        pytest.fail("a test that uses the card needs pytest.mark.gpu", pytrace=False)
    card = Card(pytest.importorskip("torch"))
    card.reset()
    yield card
    card.reset()
