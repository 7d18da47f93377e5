"""What a program's source shows to limit a holder, and what only looks as if it did."""

import math
import textwrap

import pytest

from memguard.measure.source.holder import Sought
from memguard.measure.source.program import Program
from memguard.measure.source.restraints import LiveFacts, find_usage
from memguard.measure.source.search import find_store
from memguard.records import Phase
from memguard.records.observations import Release

NUMBERS = {"capacity": 500, "KEEP": 3, "max_size": None, "endless": math.inf}
STORE = "self.kept.append(x)\n"


@pytest.fixture
def usage(tmp_path):
    def usage(step, *, is_list=True, **other_methods):
        methods = {"__init__": "self.kept = []", "training_step": step, **other_methods}
        source = "class Net:\n" + "".join(
            f"    def {name}(self, x):\n{textwrap.indent(body, ' ' * 8)}\n"
            for name, body in methods.items()
        )
        (tmp_path / "train.py").write_text(source)
        program = Program([str(tmp_path / "train.py")])
        holder = Sought(["kept"], ["Net"])
        store = find_store(program, holder)
        return find_usage(program, holder, store, LiveFacts(NUMBERS, is_list))

    return usage


def releases(usage):
    return [(restraint.release, restraint.entries) for restraint in usage.restraints]


@pytest.mark.parametrize(
    ("step", "entries"),
    [
        (STORE + "if len(self.kept) > self.capacity:\n    self.kept.pop(0)", 500),
        (STORE + "while KEEP < len(self.kept):\n    del self.kept[0]", 3),
        (STORE + "if len(self.kept) > 2 * self.cfg['capacity']:\n    self.kept.clear()", 1000),
        (STORE + "if len(self.kept) >= 64:\n    self.kept = []", 64),
        (STORE + "self.kept = self.kept[-KEEP:]", 3),
        (STORE + "tail = self.kept[-KEEP:]\nself.kept = tail", 3),
        (STORE + "self.kept[:] = self.kept[-100:]", 100),
        (STORE + "del self.kept[:-100]", 100),
        (STORE + "self.kept = sorted(self.kept)[:KEEP]", 3),
        (STORE + "self.kept = heapq.nlargest(KEEP, self.kept)", 3),
        (STORE + "if len(self.kept) > self.budget():\n    self.kept.pop()", None),
        ("self.kept = torch.cat([self.kept, x])[-4096:].clone()", 4096),
        ("if len(self.kept) < self.capacity:\n    " + STORE, 500),
        ("if len(self.kept) >= self.capacity:\n    return\n" + STORE, 500),
        ("self.kept[self.step % self.capacity] = x", 500),
        ("slot = self.step % self.capacity\nself.kept[slot] = x", 500),
        ("heappush(self.kept, x)\nif len(self.kept) > KEEP:\n    heappop(self.kept)", 3),
        ("self.kept[x.name] = x\nif len(self.kept) > 9:\n    self.kept.popitem(last=False)", 9),
    ],
)
def test_a_cap_is_found_with_its_number(usage, step, entries):
    assert releases(usage(step)) == [(Release.CAPS, entries)]


def test_a_cap_may_evict_in_another_method(usage):
    step = STORE + "if len(self.kept) > KEEP:\n    self.evict(x)"
    assert releases(usage(step, evict="self.kept.pop(0)"))[0] == (Release.CAPS, 3)


@pytest.mark.parametrize(
    "step",
    [
        STORE,
        STORE + "if len(self.kept) > 100:\n    print('many')",
        STORE + "if len(self.kept) % 100 == 0:\n    self.log(x)",
        STORE + "recent = self.kept[-100:]",
        STORE + "self.other.pop(0)",
        STORE + "first = x[:KEEP]\nself.kept = first if x else self.kept",
        "longer = self.kept + [x[:KEEP]]\nself.kept = longer",
        STORE + "self.kept[-1] = x.detach()",
        STORE + "if self.max_size and len(self.kept) > self.max_size:\n    self.kept.pop(0)",
        STORE + "if len(self.kept) > self.endless:\n    self.kept.pop(0)",
    ],
)
def test_what_limits_nothing(usage, step):
    assert releases(usage(step)) == []


@pytest.mark.parametrize(
    "line",
    [
        "if self.debugging:\n    self.kept.clear()",
        "self.kept.pop(self.step - 10, None)",
        "while self.used > self.budget:\n    self.used -= self.kept.pop(0).nbytes",
        "self.kept = self.kept[1:]",
        "fresh = [each for each in self.kept if each.step > x]\nself.kept = fresh",
        "new = self.kept + [x]\nif len(new) > KEEP:\n    new = new[1:]\nself.kept = new",
    ],
)
def test_what_may_evict_has_no_number(usage, line):
    assert releases(usage(STORE + line)) == [(Release.EVICTS, None)]


@pytest.mark.parametrize(
    ("step", "is_selection"),
    [
        ("self.kept.append(self.pool.pop())", True),
        ("chosen = [self.pool[i] for i in x]\nself.kept.extend(chosen)", True),
        ("self.kept.append(self(x)[:1])", False),
        (STORE + "self.kept = self.kept[-self.most :]", False),
        (STORE + "self.kept = [each for each in self.kept if each.any()]", False),
        (STORE + "tail = self.kept[-self.most :]\nself.kept = tail", False),
        ("self.kept = self.pool[: self.most]", True),
        (STORE, False),
    ],
)
def test_what_is_picked_from_another_container_may_be_old(usage, step, is_selection):
    assert usage(step).is_selection is is_selection


def test_a_key_that_is_formatted_is_no_ring(usage):
    assert releases(usage("self.kept['step %d' % x] = x", is_list=False)) == []


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end", "teardown"])
def test_clearing_after_the_fit_comes_too_late(usage, hook):
    assert releases(usage(STORE, **{hook: "self.kept.clear()"})) == []


@pytest.mark.parametrize("line", ["self.kept.clear()", "self.kept = []", "del self.kept[:]"])
def test_clearing_is_found_with_its_phase(usage, line):
    (clearing,) = usage(STORE, on_train_epoch_end=line).restraints
    assert (clearing.release, clearing.phase) == (Release.CLEARS, Phase.EPOCH_END)
    assert clearing.location.endswith("train.py:8")


@pytest.mark.parametrize(
    ("test", "every", "phase"),
    [("self.global_step % 200 == 0", 200, None), ("epoch % KEEP == 2", 3, Phase.EPOCH_END)],
)
def test_clearing_now_and_then_is_found_with_its_period(usage, test, every, phase):
    (clearing,) = usage(STORE + f"if {test}:\n    self.kept.clear()").restraints
    assert (clearing.release, clearing.every, clearing.phase) == (Release.CLEARS, every, phase)


@pytest.mark.parametrize(
    ("key", "found"), [("x", True), ("int(x)", True), ("self.paths[x]", True), ("time()", False)]
)
def test_a_cache_under_the_index_of_a_sample(usage, key, found):
    cache = usage("pass", is_list=False, __getitem__=f"self.kept[{key}] = load(x)")
    assert releases(cache) == [(Release.INDEXES, None)] * found


@pytest.mark.parametrize(
    ("step", "found"), [("self.kept = load(x)", True), ("self.kept = cat([self.kept, x])", False)]
)
def test_a_value_is_replaced_only_if_it_owes_nothing_to_the_last(usage, step, found):
    assert releases(usage(step)) == [(Release.REPLACES, None)] * found


@pytest.mark.parametrize(
    ("line", "is_drawn_from"),
    [
        ("return random.sample(self.kept, 32)", True),
        ("return self.kept[x]", True),
        ("yield self.kept.pop(x)", True),
        ("self.kept.pop(0)", False),
        ("return self.kept[-1]", False),
    ],
)
def test_entries_that_are_drawn_may_yet_be_trained_on(usage, line, is_drawn_from):
    assert usage(STORE, next_batch=line).is_drawn_from is is_drawn_from
