"""A heap walk keeps to its allowance, whatever the heap holds, and says what it left out."""

import sys
import threading
import types

import pytest

from memguard.measure.walk import heap_search
from memguard.measure.walk.heap_search import HeapSearch
from memguard.measure.walk.roots import Subject
from memguard.records.units import MIB
from tests.measure.walking import census_of
from tests.programs import first_only, result_of, write_program

PROGRAM = """
    import gc, json, threading
    from pathlib import Path
    from memguard.measure.walk.heap_search import HeapSearch
    from memguard.measure.counters.kernel import process_counters
    from memguard.measure.walk.roots import Subject

    gc.disable()
    rows = {heap}
    Path("/proc/self/clear_refs").write_text("5")
    (before,), search = process_counters("VmRSS"), HeapSearch()
    walks = [search.walk(Subject(None), threading.get_ident(), {room}) for _ in range(2)]
    print(json.dumps([process_counters("VmHWM")[0] - before, walks[-1].objects, walks[-1].gaps]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("room", [None, 120 * MIB])
@pytest.mark.parametrize(
    "heap",
    first_only(
        "[[] for _ in range(3_000_000)]",
        "[[None] * 90_000 for _ in range(400)]",
        "[{str(key): [] for key in range(30)} for _ in range(60_000)]",
    ),
)
def test_the_memory_that_a_walk_takes_is_bounded(heap, room):
    taken, objects, gaps = result_of(write_program(PROGRAM.format(heap=heap, room=room)))
    assert taken < (room // 4 if room else 100 * MIB)
    assert objects < 400_000
    assert "a sample of your objects" in gaps


def test_with_too_little_room_there_is_no_walk():
    assert HeapSearch().walk(Subject(None), threading.get_ident(), 64 * MIB) is None


def test_a_walk_that_has_to_stop_says_so_and_the_next_ones_get_further(monkeypatch):
    library = types.ModuleType("library")
    vars(library).update({f"table{n}": [[[n]]] for n in range(3000)}, zebra=[bytes(MIB)])
    monkeypatch.setattr(heap_search, "library_roots", lambda: list(vars(library).items()))
    monkeypatch.setattr(heap_search, "_OBJECTS", 8000)
    search = HeapSearch()

    walks = [search.walk(Subject(None), threading.get_ident()) for _ in range(6)]

    assert not walks[0].has_libraries
    assert "of the libraries' globals" in walks[0].gaps[-1]
    assert walks[-1].has_libraries
    assert walks[-1].holdings["zebra",].size > MIB


def test_a_librarys_class_keeps_its_name_when_the_program_leads_to_it(monkeypatch):
    library = {"Registry": type("Registry", (), {"__module__": "logging", "windows": [bytes(MIB)]})}
    monkeypatch.setattr(heap_search, "library_roots", lambda: list(library.items()))
    callbacks = {"on_close": types.MethodType(print, library["Registry"])}

    holdings = census_of(callbacks, whole_heap=True).holdings

    assert holdings["Registry", ".windows"].size > MIB
    assert ("held",) not in holdings


def test_the_newest_entries_of_a_librarys_long_table_are_read(monkeypatch):
    table = dict.fromkeys(range(3000)) | {"newest": bytes(MIB)}
    monkeypatch.setattr(heap_search, "library_roots", lambda: [("table", table)])

    assert census_of(whole_heap=True).holdings["table",].size > MIB


DEEP_ENTRIES = """
    import json, sys, types, memguard

    library = sys.modules["library"] = types.ModuleType("library")
    library.__file__, library.registry, own = "/site-packages/library.py", [], []

    def part(depth):
        return types.SimpleNamespace(**{{name: depth and part(depth - 1) for name in "abcd"}})

    {before}
    with memguard.watch(None) as guard:
        for epoch in guard.epochs(range(12)):
            {each_epoch}
    print(json.dumps([[each.holder, each.growth_bytes] for each in guard.report.findings]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["library.registry", "own"])
def test_a_container_is_named_although_its_entries_are_too_deep_to_read(holder):
    program = DEEP_ENTRIES.format(before="", each_epoch=f"{holder}.append(part(7))")
    ((found, rate),) = result_of(write_program(program))
    assert found == holder
    assert rate > 2 * MIB  # 21,845 objects with their tables, which the counters underrate


@pytest.mark.slow
def test_small_entries_beside_one_that_is_too_deep_to_read_are_no_leak():
    program = DEEP_ENTRIES.format(before="own.append(part(8))", each_epoch="own.append([epoch])")
    assert result_of(write_program(program)) == []
