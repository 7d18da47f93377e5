"""Supplies the private functions that ``torch.cuda`` calls, which the CPU build leaves out."""

from functools import partial
from types import SimpleNamespace

import torch

_UNTRACKED_GAUGES = ("allocation", "segment", "active", "inactive_split", "requested_bytes")
_UNTRACKED_COUNTS = (
    "max_split_size",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
)


def bind(library, cards):
    _bind_native_functions(library, cards)
    _bind_module_functions(library)
    _bind_generators(library, cards)
    torch.UntypedStorage.__new__ = _new_storage
    # Each step would ask the accelerator's stream whether a graph is being captured.
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    torch.optim.Optimizer._cuda_graph_capture_health_check = lambda self: None


def _bind_native_functions(library, cards):
    functions = {
        "init": lambda: None,
        "getDeviceCount": lambda: cards,
        "getDevice": library.get_device,
        "setDevice": library.set_device,
        "memoryStats": partial(_memory_stats, library),
        "resetPeakMemoryStats": library.reset_peaks,
        "resetAccumulatedMemoryStats": library.reset_counts,
        "emptyCache": library.empty_cache,
        "getMemoryFraction": library.get_fraction,
        "setMemoryFraction": lambda fraction, device: library.set_fraction(device, fraction),
        "isInBadFork": lambda: False,
        "synchronize": lambda: None,
        "getCurrentRawStream": lambda device: 0,
        "isCurrentStreamCapturing": lambda: False,
        "clearCublasWorkspaces": lambda: None,
    }
    for name, function in functions.items():
        # dynamo hashes each of these as it is imported, and a ctypes function has no hash.
        setattr(torch._C, f"_cuda_{name}", partial(function))


def _bind_module_functions(library):
    """``torch.cuda`` chose stubs for these as it was imported."""
    cuda = torch.cuda
    cuda._cudart = SimpleNamespace(cudaMemGetInfo=partial(_free_and_total, library))
    cuda._exchange_device = partial(_exchange_device, library)
    cuda._maybe_exchange_device = cuda._exchange_device
    cuda._get_device_properties = partial(_properties, library)
    cuda._device_count_nvml = lambda: -1  # no answer, so torch asks getDeviceCount
    cuda._is_in_bad_fork = lambda: False
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    cuda._queued_calls.clear()  # checks that torch was compiled for the card's architecture


def _bind_generators(library, cards):
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(cards))
    for device, generator in enumerate(torch.cuda.default_generators):
        library.set_generator(device, generator._cdata)


def _new_storage(cls, *arguments, **options):
    """The CPU build's constructor refuses ``cuda``, which ``torch.load`` and ``deepcopy`` need."""
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    size = arguments[0] if arguments else 0
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _exchange_device(library, device):
    if device < 0:
        return -1
    before = library.get_device()
    library.set_device(device)
    return before


def _properties(library, device):
    return SimpleNamespace(
        name="Simulated",
        uuid=f"simulated-{device}",
        total_memory=library.get_capacity(device),
        major=7,
        minor=0,
        multi_processor_count=1,
    )


def _free_and_total(library, device):
    total = library.get_capacity(device)
    return total - library.get_statistics(device).reserved.current, total


def _memory_stats(library, device):
    """It has the real one's keys. Figures by pool, running totals and block counts are zero."""
    statistics = library.get_statistics(device)
    return {
        **{name: _by_pool(_gauge()) for name in _UNTRACKED_GAUGES},
        **dict.fromkeys(_UNTRACKED_COUNTS, 0),
        "oversize_allocations": _gauge(),
        "oversize_segments": _gauge(),
        "allocated_bytes": _tracked(statistics.allocated),
        "active_bytes": _tracked(statistics.allocated),
        "reserved_bytes": _tracked(statistics.reserved),
        "inactive_split_bytes": _tracked(statistics.inactive_split),
        "num_alloc_retries": statistics.retries,
        "num_ooms": statistics.failures,
    }


def _tracked(gauge):
    return _by_pool(_gauge(gauge.current, gauge.peak))


def _by_pool(overall):
    return {"all": overall, "small_pool": _gauge(), "large_pool": _gauge()}


def _gauge(current=0, peak=0):
    return {"current": current, "peak": peak, "allocated": 0, "freed": 0}
