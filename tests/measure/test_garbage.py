"""The garbage scan agrees with the collector, and never acts for it."""

import ctypes
import gc
import random
import weakref

import pytest

from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.garbage import Scan
from tests.measure.leaking import small_heap  # noqa: F401
from tests.measure.walking import MIB, census_of


@pytest.fixture(autouse=True)
def _no_collections(small_heap):  # noqa: F811
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Ring:
    def __init__(self, payload=None):
        self.payload, self.me = payload, self


def garbage(*, young_only=False):
    return Scan(Catalogue(), young_only=young_only, most=10**6).garbage(set())


@pytest.mark.parametrize("young_only", [True, False])
def test_a_dead_cycle_is_sized_and_named(young_only):
    Ring([bytes(MIB), {"nested": bytes(MIB)}])

    found = garbage(young_only=young_only)

    assert found.size == pytest.approx(2 * MIB, rel=0.02)
    assert found.types[0] == "Ring"


@pytest.mark.parametrize("young_only", [True, False])
def test_a_cycle_that_only_a_local_variable_holds_is_alive(young_only):
    ring = Ring(bytes(MIB))

    assert garbage(young_only=young_only).size < MIB / 10
    assert ring.me is ring


def test_garbage_is_not_charged_for_what_the_living_share():
    shared = bytes(MIB)
    Ring(shared)

    assert garbage().size < MIB / 10


@pytest.mark.parametrize("seed", range(5))
def test_the_scan_finds_as_many_objects_as_the_collector_frees(seed):
    garbage()  # imports the runtimes
    rng = random.Random(seed)
    gc.collect()
    nodes = [[] for _ in range(500)]
    for _ in range(700):
        rng.choice(nodes).append(rng.choice(nodes))
    del nodes[3:]

    assert garbage().objects == gc.collect() > 0


def test_no_finalizer_runs_and_no_weak_reference_is_cleared():
    finalized = []

    class Watched(Ring):
        def __del__(self):
            finalized.append(True)

    reference = weakref.ref(Watched(bytes(MIB)))

    assert census_of(whole_heap=True).garbage.size >= MIB
    assert reference() is not None
    assert finalized == []


def test_a_long_dead_chain_is_found_whole():
    head = tail = []
    for _ in range(200_000):
        head = [head]
    tail.append(head)
    del head, tail

    assert garbage().objects >= 200_000


def test_a_dead_model_is_counted_without_the_weights_that_the_live_one_shares():
    torch = pytest.importorskip("torch")
    live = torch.nn.Linear(512, 512, bias=False)
    census_of(model=live)
    gc.collect()
    Ring([torch.nn.Linear(512, 512, bias=False), live.weight.detach()])

    found = census_of(model=live, garbage=True).garbage

    assert found.models == 1
    assert found.size == pytest.approx(MIB, rel=0.05)


def test_a_tensor_that_only_native_code_holds_is_an_orphan():
    torch = pytest.importorskip("torch")
    before = census_of(whole_heap=True).orphans
    tensor = torch.ones(MIB // 4)
    address = ctypes.c_void_p(id(tensor))
    ctypes.pythonapi.Py_IncRef(address)
    del tensor

    after = census_of(whole_heap=True).orphans
    ctypes.pythonapi.Py_DecRef(address)

    assert (after.tensors - before.tensors, after.size - before.size) == (1, MIB)
