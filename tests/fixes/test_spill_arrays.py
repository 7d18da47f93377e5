"""A spilled array is the same array, and one with an unseen alias is not spilled."""

import copy
import functools
import pickle
import sys
import tracemalloc
import weakref
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from memguard.fixes.spill import ndarrays, segments
from memguard.runtimes import mapped
from tests.fixes.spill_support import on_disk, spill

Pair = namedtuple("Pair", "loss weights")


@dataclass(frozen=True, slots=True)
class Slotted:
    value: object


def values():
    return np.arange(4096.0).reshape(64, 64).copy()


def cached(array, size=None):
    pending = [array]
    function = functools.lru_cache(size)(lambda key: pending.pop())
    function(1)
    return function


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda a: [a], lambda h: h[0]),
        (lambda a: {(0, np.int64(1)): a}, lambda h: h[0, 1]),
        (lambda a: OrderedDict(a=a), lambda h: next(iter(h.values()))),
        (lambda a: deque([1, a]), lambda h: h[1]),
        (lambda a: SimpleNamespace(a=a), lambda h: h.a),
        (Slotted, lambda h: h.value),
        (lambda a: [(0.5, [a])], lambda h: h[0][1][0]),
        (lambda a: [(values(), (1, a), values())], lambda h: h[0][1][1]),
        (lambda a: [Pair(0.5, a)], lambda h: h[0].weights),
        (cached, lambda h: h(1)),
        (lambda a: cached([a], size=8), lambda h: h(1)[0]),
    ],
)
def test_arrays_move_in_each_kind_of_holder(wrap, unwrap):
    holder = wrap(values())

    attempt = spill(holder)

    assert "left alone" not in attempt.note
    assert on_disk(unwrap(holder))
    assert np.array_equal(unwrap(holder), values())


def read_only():
    array = values()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "make",
    [
        read_only,
        lambda: np.asfortranarray(values()),
        lambda: values()[::-2, 3],
        lambda: np.broadcast_to(values(), (2, 64, 64)),
        lambda: values().astype(">i2"),
        lambda: values().astype("U8"),
        lambda: values().astype("datetime64[s]"),
        lambda: np.ones(512, dtype=[("a", "i1"), ("b", "f8")]),
    ],
)
def test_values_layout_and_flags_are_kept(make):
    kept, twin = [make()], make()
    alignment = kept[0].ctypes.data % 64

    spill(kept)

    (array,) = kept
    assert on_disk(array)
    assert type(array) is np.ndarray
    assert (array.dtype, array.strides) == (twin.dtype, twin.strides)
    assert array.flags.writeable == twin.flags.writeable
    assert array.ctypes.data % 64 == alignment
    for same in (array, copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert np.array_equal(same, twin)


@pytest.mark.parametrize("make", [values, lambda: values()[3:].T])
def test_an_array_keeps_its_identity_and_its_base(make):
    kept = [(make(),)]

    def facts():
        ((array,),) = kept
        return id(kept[0]), id(array), id(array.base), array.flags.num, sys.getrefcount(array)

    before, reference = facts(), weakref.ref(kept[0][0])

    assert spill(kept).applied
    assert facts() == before
    assert reference() is kept[0][0]


@pytest.mark.parametrize("size", [0, 100, 4096, 10**6])
def test_a_spilled_array_can_be_resized_and_its_file_then_goes(size):
    files, kept, twin = mapped.count(), [values(), values()], values()
    spill(kept)

    for array in (kept[0], twin):
        array.resize(size, refcheck=False)
        array.resize(size + 1, refcheck=False)

    assert np.array_equal(kept[0], twin)
    assert np.array_equal(kept.pop(), values())
    assert mapped.count() == files


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.sort(axis=0),
        lambda a: a.partition(3, axis=0),
        lambda a: a.byteswap(inplace=True),
        lambda a: a.__setstate__(np.ones(9).__reduce__()[2]),
        lambda a: np.random.default_rng(0).shuffle(a),
        lambda a: np.matmul(a, a, out=a),
        lambda a: a.put([1, 2], a.argsort(axis=0)[0, :2]),
    ],
)
def test_changes_in_place_give_the_same_result(change):
    kept, twin = [values()], values()
    spill(kept)

    change(kept[0])
    change(twin)

    assert np.array_equal(kept[0], twin)


def test_a_spilled_array_may_die_while_an_exception_is_on_its_way():
    kept = [values()]
    spill(kept)

    with pytest.raises(ZeroDivisionError):
        [kept.pop(), 1 / 0]


def test_the_old_memory_is_freed_as_numpy_would():
    tracemalloc.start()
    try:
        kept = [np.ones(2**20)]
        spill(kept)
        assert tracemalloc.get_traced_memory()[0] < 2**22
    finally:
        tracemalloc.stop()


def test_a_numpy_with_another_layout_is_declined(monkeypatch):
    monkeypatch.setattr(ndarrays, "_CAPSULE_NAME", b"something else")

    assert "this version of NumPy" in spill([values()]).note


def test_aliases_inside_the_holder_stay_aliases():
    kept = [values()]
    inner = (kept[0], kept[0][2:])
    kept += [kept[0], (inner, (inner,)), inner]
    del inner

    assert spill(kept).note.startswith("moved 2 arrays (32.0 KiB)")

    kept[0][2, 0] = -1
    assert kept[0] is kept[1] is kept[3][0]
    assert kept[2][0] is kept[2][1][0] is kept[3]
    assert kept[3][1][0, 0] == -1


@pytest.mark.parametrize(
    "alias",
    [
        lambda h: h[0][0],
        lambda h: h[0][0][1:],
        lambda h: memoryview(h[0][0]),
    ],
)
def test_an_array_with_an_alias_elsewhere_stays(alias):
    kept = [(values(),)]
    elsewhere = alias(kept)

    assert spill(kept).note == "left alone 1 array also referred to from elsewhere"
    del elsewhere
    assert spill(kept).applied


def test_a_slice_of_a_live_dataset_stays():
    dataset = values()

    assert not spill([dataset[:32]]).applied


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: [np.full(999, None)], "1 array holding Python objects"),
        (lambda: [np.ma.array(values())], "1 array of a subclass or a special layout"),
        (lambda: [np.frombuffer(bytearray(4096))], "1 array in shared, pinned or borrowed memory"),
        (lambda: cached(values(), size=8), "1 array also referred to from elsewhere"),
        (values, "1 array also referred to from elsewhere"),
        (lambda: [np.ones(8)], "values under 1 KiB"),
    ],
)
def test_what_cannot_move_is_named(make, note):
    attempt = spill(make())

    assert not attempt.applied
    assert attempt.note == f"left alone {note}"


@pytest.mark.parametrize(
    "meddle",
    [
        lambda kept, taken: kept[0].fill(7),
        lambda kept, taken: taken.append(kept[0]),
        lambda kept, taken: kept.insert(0, "first"),
        lambda kept, taken: taken.append(kept.pop()),
    ],
)
def test_a_change_made_while_the_file_is_written_stops_the_move(meddle, monkeypatch):
    kept, taken = [values()], []
    monkeypatch.setattr(segments.os, "fsync", lambda _: meddle(kept, taken))

    assert spill(kept).note == "left alone 1 array in use by another thread"


def test_no_user_code_runs():
    calls = []
    names = "__getattribute__ __iter__ __len__ __getitem__ __setitem__ __eq__ __bool__ __repr__"
    spies = {name: lambda *_, name=name: calls.append(name) for name in names.split()}
    spies["__hash__"] = lambda _: calls.append("__hash__") or 0
    kept = [
        type("List", (list,), spies)([values()]),
        type("Dict", (dict,), spies)(a=values()),
        type("Deque", (deque,), spies)([values()]),
        {type("Key", (), spies)(): values()},
    ]
    calls.clear()

    attempt = spill(kept)

    assert calls == []
    assert attempt.note.startswith("moved 3 arrays")


def test_functions_classes_and_modules_are_not_entered():
    def function():
        pass

    module = type(np)("module")
    function.kept, module.kept = [values()], [values()]

    attempt = spill([function, module, type("Class", (), {"kept": [values()]})])

    assert attempt.note == "found no tensors or arrays"


def test_deep_and_cyclic_holders_are_walked():
    head = tail = []
    for _ in range(20_000):
        tail.append([])
        tail = tail[0]
    tail += [values(), head]

    assert spill(head).applied
    assert on_disk(tail[0])
