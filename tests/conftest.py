import gc
import os
import pkgutil
import re
import site
import threading
from functools import cache

import psutil
import pytest

from memguard.guard.budget import OF_THIS_PROCESS
from memguard.measure import user_code
from memguard.measure.walk import heap_search
from memguard.records.units import MIB
from tests.gpu.cuda import describe_cuda, has_cuda, provide_cuda, why_no_cuda

# Set before any framework is imported, and inherited by the programs that tests start.
os.environ["MEMGUARD_STRICT"] = "1"  # an error inside memguard raises instead of warning
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.pop("MEMGUARD_CONFIG", None)


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path_factory, monkeypatch):
    """Logs and checkpoints go to the working directory by default."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def _collect_garbage():
    """A full collection is slow, so it waits until there may be something to free."""
    collected_at = 0

    def collect():
        nonlocal collected_at
        gc.collect(1)
        if abs(_allocated() - collected_at) > MIB:
            gc.collect()
            collected_at = _allocated()

    return collect


def _allocated():
    if not hasattr(psutil, "heap_info"):
        return psutil.Process().memory_info().rss
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used


@pytest.fixture(autouse=True)
def _no_earlier_garbage(_collect_garbage):
    """Or an earlier test's model is freed during this one, and the drop hides a rise."""
    _collect_garbage()


@pytest.fixture(autouse=True)
def _own_budget():
    """Each test stands for a process of its own."""
    OF_THIS_PROCESS.reset()


@pytest.fixture(autouse=True)
def _own_modules(request, monkeypatch):
    """The other files of tests are no part of this one's program, to be walked and searched."""
    everything = user_code.user_modules

    def is_own(module):
        return module is request.module or ".test_" not in vars(module).get("__name__", "")

    monkeypatch.setattr(user_code, "user_modules", lambda: list(filter(is_own, everything())))


@pytest.fixture(autouse=True)
def _own_libraries(request, monkeypatch):
    """Nor are the libraries that only other files use, which would add seconds to each search."""
    foreign, everything = _libraries_foreign_to(request.path), heap_search.library_roots

    def own_roots():
        return [root for root in everything() if root[0].partition(".")[0] not in foreign]

    monkeypatch.setattr(heap_search, "library_roots", own_roots)


@cache
def _libraries_foreign_to(path):
    return _installed() - set(re.findall(r"\w+", path.read_text(encoding="utf-8")))


@cache
def _installed():
    return {module.name for module in pkgutil.iter_modules(site.getsitepackages())}


@pytest.fixture
def wait_for_poll(monkeypatch):
    """Holds a batch at its peak until the polling thread has seen it, however busy the machine."""
    from memguard.measure.counters.peaks import PeakWatch

    polled, read = threading.Semaphore(0), PeakWatch._levels
    monkeypatch.setattr(PeakWatch, "_levels", lambda self: (read(self), polled.release())[0])

    def wait():
        if any(thread.name == "memguard-peak" for thread in threading.enumerate()):
            while polled.acquire(blocking=False):
                pass
            for _ in range(2):  # the first may have begun before the peak
                assert polled.acquire(timeout=30)

    return wait


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        action="store_true",
        help="run only the gpu tests, on a simulated CUDA device if there is no real one",
    )


def pytest_configure(config):
    """The simulated device changes torch for the whole process, so no other test may share it."""
    if config.getoption("gpu"):
        chosen = config.option.markexpr
        config.option.markexpr = f"gpu and ({chosen})" if chosen else "gpu"
        provide_cuda()


def pytest_ignore_collect(collection_path, config):
    """Collecting the other files would import every framework."""
    if config.getoption("gpu") and collection_path.match("test_*.py"):
        return b"mark.gpu" not in collection_path.read_bytes() or None
    return None


def pytest_collection_finish():
    """Hide the frameworks from the collector, or each full collection would take a second."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("gpu"):
        terminalreporter.write_line(f"gpu tests: {describe_cuda()}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_cuda():
        pytest.skip(why_no_cuda())
    if item.get_closest_marker("recent_torch"):
        torch = pytest.importorskip("torch")
        spills = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
        if not (spills and hasattr(torch._C._autograd.SavedTensor, "data")):
            pytest.skip("this torch cannot exchange storages or show saved tensors")
