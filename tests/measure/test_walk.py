"""A walk runs none of the program's code, survives any heap, and leaves nothing behind."""

import collections
import functools
import gc
import sys
import threading
import types
import weakref

import pytest

from tests.measure.leaking import small_heap  # noqa: F401
from tests.measure.walking import MIB, census_of, measure_in_every_way, size_of

pytestmark = pytest.mark.usefixtures("small_heap")

COMMON_HOOKS = "__getattribute__ __len__ __bool__ __eq__ __hash__ __repr__ __iter__"
TYPE_HOOKS = f"{COMMON_HOOKS} __instancecheck__ __subclasscheck__".split()
HOOKS = f"""
    {COMMON_HOOKS} __getattr__ __ne__ __lt__ __str__ __format__ __sizeof__ __reversed__ __contains__
    __getitem__ __index__ __dir__ __reduce_ex__ keys items values get copy
""".split()


class Tripwire:
    """Makes classes whose every hook, and every hook of their metaclass, notes its own call."""

    def __init__(self):
        self.calls = []
        self.armed = False

    def subclass(self, base):
        hooks = {name: self._hook(name, type) for name in TYPE_HOOKS}
        members = {name: self._hook(name, base) for name in HOOKS}
        for name in ("__class__", "__dict__", "shape", "maxlen", "args", "func"):
            members[name] = property(self._hook(name, object))
        return type("Meta", (type,), hooks)("Hostile", (base,), {**members, "__module__": __name__})

    def _hook(self, name, base):
        def hook(obj, *arguments):
            if self.armed:
                self.calls.append(name)
                raise RuntimeError(name)
            return getattr(base, name)(obj, *arguments)

        return hook

    def __enter__(self):
        self.armed = True

    def __exit__(self, *_):
        self.armed = False


class Node:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def paused(value):
    yield
    yield value


def raised(value):
    try:
        raise ValueError
    except ValueError as error:
        return error


def test_no_hook_of_any_kind_of_object_runs_wherever_it_is_kept():
    tripwire = Tripwire()
    bases = (object, list, tuple, dict, set, frozenset, str, bytes, bytearray, int, Exception)
    bases += (collections.deque, collections.OrderedDict, types.SimpleNamespace)
    objects = [tripwire.subclass(base)() for base in bases]
    objects.append(tripwire.subclass(functools.partial)(print))
    for obj in objects:
        object.__setattr__(obj, "payload", bytes(MIB))
    plain = objects[0]
    cached = functools.cache(lambda key: plain)
    cached(plain)
    held = Node(
        objects=objects,
        classes=[type(obj) for obj in objects],
        keyed={plain: plain},
        members={plain},
        closure=lambda default=plain: plain,
        method=types.MethodType(paused, plain),
        cached=cached,
        generator=paused(plain),
        error=raised(plain),
    )
    garbage = [tripwire.subclass(object)()]
    garbage.append(garbage)
    del garbage

    with tripwire:
        census = measure_in_every_way(held, model=objects[3])

    assert tripwire.calls == []
    assert census.holdings["held",].size == pytest.approx((len(objects) - 1) * MIB, rel=0.05)


def test_a_dict_that_is_its_own_attribute_table_is_read_without_its_methods():
    calls = []

    class Settings(dict):
        def __iter__(self):
            calls.append("iter")

        keys = copy = items = __iter__

    settings = Settings(blob=bytes(MIB))
    settings.__dict__ = settings

    assert census_of(settings).holdings["held", ".blob"].size == pytest.approx(MIB, rel=0.01)
    assert calls == []


def test_dead_weak_references_are_passed_over():
    target, function = Node(), lambda: None
    held = [weakref.proxy(target), weakref.proxy(function), weakref.ref(target), bytes(MIB)]
    del target, function

    assert measure_in_every_way(held).holdings["held",].size == pytest.approx(MIB, rel=0.01)


def test_a_weak_reference_is_not_charged_for_its_target():
    target = Node(blob=bytes(MIB))

    assert size_of([weakref.proxy(target), weakref.ref(target)]) == 0


def test_a_linked_list_a_million_deep_is_one_holder_and_is_not_read_to_its_end():
    head = None
    for _ in range(1_000_000):
        head = [head]

    census = census_of(head, garbage=True)

    assert census.holdings["held",].entries > 10_000
    assert census.objects < 100_000
    assert max(len(route) for route in census.holdings if route[0] == "held") == 1


def test_a_model_may_nest_under_one_name_without_becoming_a_chain():
    torch = pytest.importorskip("torch")
    model = inner = torch.nn.Identity()
    inner.seen = [bytes(MIB)]
    for _ in range(6):
        model = torch.nn.Sequential(model)

    assert ("model", *["[0]"] * 6, ".seen") in census_of(model=model).holdings


def test_containers_may_change_on_another_thread_during_a_walk():
    held = Node(table={}, members=set(), queue=collections.deque(), rows=[], node=Node())
    held.large = dict.fromkeys(range(40_000))
    held.cached = functools.lru_cache(50)(lambda key: [key])
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            for n in range(50):
                held.table[f"k{n}"] = held.large[-n - 1] = [n]
                held.members.add(n)
                held.queue.append(held.cached(n))
                held.rows.append([n])
                setattr(held.node, f"a{n}", [n])
            for n in range(50):
                del held.large[-n - 1]
            for container in (held.table, held.members, held.queue, held.rows, vars(held.node)):
                container.clear()

    thread, interval = threading.Thread(target=churn), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        censuses = [census_of(held, garbage=n % 8 == 0) for n in range(24)]
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)

    assert all(census.holdings["held", ".large"].entries >= 40_000 for census in censuses)


@pytest.mark.parametrize("container", [list, tuple, set, collections.deque, dict.fromkeys])
def test_a_huge_container_is_sized_from_a_sample(container):
    held = container(f"{n:0100}" for n in range(200_000))
    exact = sys.getsizeof(held) + sum(map(sys.getsizeof, held))

    holding = census_of(held).holdings["held",]

    assert holding.sampled
    assert holding.entries == 200_000
    assert holding.size == pytest.approx(exact, rel=0.1)


def test_an_object_that_all_entries_share_is_charged_once():
    shared = bytes(MIB)

    assert size_of([shared] * 100_000) < 2 * MIB


def test_keys_that_may_be_data_are_never_spelled_out():
    census = census_of({"jane@example.org": bytes(MIB), "scores": bytes(MIB)})

    steps = {route[1] for route in census.holdings if route[0] == "held" and len(route) > 1}
    assert steps == {"[*]", "['scores']"}


def test_a_walk_keeps_nothing_alive_and_leaves_no_cycles():
    class Local:
        pass

    held = Node(rows=[Local()], generator=paused(Local()))
    references = [weakref.ref(held), weakref.ref(held.rows[0])]
    census_of(held)  # imports the runtimes
    gc.collect()
    gc.disable()
    try:
        census = measure_in_every_way(held)
        del held
        alive = [reference() for reference in references]
        cycles = gc.collect()
    finally:
        gc.enable()

    assert census.objects
    assert alive == [None, None]
    assert cycles == 0


def test_a_walk_keeps_no_class_alive():
    cls = type("Local", (), {"__slots__": ("rows",)})
    reference = weakref.ref(cls)

    measure_in_every_way([cls()])
    del cls
    gc.collect()

    assert reference() is None


def test_a_class_that_a_module_of_the_users_drops_is_not_kept_alive(monkeypatch):
    monkeypatch.setitem(globals(), "Handle", type("Handle", (weakref.ref,), {}))
    reference = weakref.ref(globals()["Handle"])

    census_of([reference()(Node)])
    monkeypatch.undo()
    gc.collect()

    assert reference() is None


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        census_of([], garbage=True)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
