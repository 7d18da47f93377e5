"""A sampled container gets the size that it really has, whatever its entries share."""

import collections
import random
import tracemalloc
from itertools import pairwise
from types import SimpleNamespace

import pytest

from memguard.measure.walk.containers import DICT
from memguard.measure.walk.walker import SAMPLE
from memguard.runtimes.base import runs_for
from tests.findings import line_of, the_finding
from tests.measure.leaking import Leak, assert_named, small_heap, watch  # noqa: F401
from tests.measure.walking import MIB, census_of, size_of
from tests.programs import first_only

np = pytest.importorskip("numpy")

pytestmark = pytest.mark.usefixtures("small_heap")

ENTRIES = 6400
BYTES = 2000


class Node:
    def __init__(self, parent=None):
        self.parent, self.data = parent, frame()


def frame(count=1):
    return np.ones(count * BYTES, np.uint8)


def tree(depth, width, parent=None):
    node = Node(parent)
    node.children = [tree(depth - 1, width, node) for _ in range(width if depth else 0)]
    return node


def rows_of_batches():
    return [row for _ in range(ENTRIES // 64) for row in frame(64).reshape(64, -1)]


def rows_of_one_array():
    return list(frame(ENTRIES).reshape(ENTRIES, -1))


def transitions():
    states = [frame() for _ in range(ENTRIES)]
    return [(state, 1, 0.5, following, False) for state, following in pairwise(states)]


def stacked_frames():
    frames = [frame() for _ in range(ENTRIES)]
    return [frames[start : start + 4] for start in range(ENTRIES)]


def steps_of_episodes():
    episodes = [SimpleNamespace(video=frame(100)) for _ in range(ENTRIES // 100)]
    return [SimpleNamespace(episode=episode) for episode in episodes for _ in range(100)]


def steps_that_their_episodes_list():
    steps = steps_of_episodes()
    for step in steps:
        vars(step.episode).setdefault("steps", []).append(step)
    return steps


def trees():
    return [tree(depth=2, width=2) for _ in range(ENTRIES)]


def trees_of_many_widths():
    widths = random.Random(0).choices(range(10), k=ENTRIES)
    return [tree(depth=1, width=width) for width in widths]


def repeats():
    return [each for each in (frame() for _ in range(ENTRIES // 2)) for _ in range(2)]


def estimated_share_of_true_size(build):
    tracemalloc.start()
    try:
        held = build()
        true_size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return size_of(held) / true_size


def as_dict(entries):
    return dict(enumerate(entries))


@pytest.mark.parametrize("container", [list, collections.deque, as_dict])
@pytest.mark.parametrize(
    "entries",
    [
        rows_of_batches,
        rows_of_one_array,
        transitions,
        stacked_frames,
        steps_of_episodes,
        steps_that_their_episodes_list,
        trees,
        trees_of_many_widths,
        repeats,
    ],
)
def test_entries_that_share_objects(entries, container):
    assert estimated_share_of_true_size(lambda: container(entries())) == pytest.approx(1, abs=0.2)


def test_a_second_list_of_the_same_entries_takes_nothing_from_the_first():
    def build():
        entries = [Node() for _ in range(ENTRIES)]
        return {"first": entries, "far": {"away": {"second": entries.copy()}}}

    assert estimated_share_of_true_size(build) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("container", [list, collections.deque, as_dict])
def test_a_variable_that_holds_the_newest_batch_takes_only_that_one(container):
    def build():
        rows = [row for _ in range(160) for row in np.ones((256, 1000), np.uint8)]
        return {"batch": rows[-1].base, "rows": container(rows)}

    assert estimated_share_of_true_size(build) == pytest.approx(1, abs=0.15)


def test_entries_that_lead_to_each_other_count_twice_at_most():
    def build():
        nodes = [Node()]
        for _ in range(8 * ENTRIES):
            nodes.append(Node(parent=nodes[-1]))
        return nodes

    assert 0.9 < estimated_share_of_true_size(build) < 2


def test_rows_of_torch_batches_under_their_ids():
    torch = pytest.importorskip("torch")
    batches = [torch.ones(64, BYTES) for _ in range(ENTRIES // 64)]
    true_size = sum(batch.nbytes for batch in batches)
    held = as_dict(row for batch in batches for row in batch)
    del batches

    assert size_of(held) == pytest.approx(true_size, rel=0.2)


@pytest.mark.parametrize("most", [1, 4, 17, 64, 256, 2048])
@pytest.mark.parametrize("length", [0, 5, 65, 2049, 100_003])
def test_a_sample_takes_no_entry_twice_and_reaches_every_part(length, most):
    taken = [index for run in runs_for(length, most) for index in range(length)[run]]

    assert taken == sorted(set(taken))
    assert min(length, most) // 4 <= len(taken) <= most
    gaps = [after - before for before, after in pairwise([0, *taken, length])]
    assert max(gaps) <= length / min(most, 3) + 1


@pytest.mark.parametrize(("length", "every"), [(16_384, 16), (65_536, 256), (64_000, 100)])
@pytest.mark.parametrize("offset", [0, -1])
def test_a_sample_is_not_in_step_with_entries_that_recur(length, every, offset):
    taken = [index for run in runs_for(length, 256) for index in range(length)[run]]
    hits = sum(index % every == offset % every for index in taken)

    assert hits == pytest.approx(len(taken) / every, abs=1)


def test_long_texts_outside_the_sample_are_not_touched():
    """Each has pages of its own, which a forked worker would copy."""
    held = {number: bytes(1000) + b"%d" % number for number in range(ENTRIES)}

    edges, read = DICT.spread(held, 64)

    ends = [held[number] for number in (*range(32), *range(ENTRIES - 32, ENTRIES))]
    assert sorted(value for _, value in edges[:read]) == sorted(ends)


def test_one_array_is_counted_once_when_two_lists_have_its_rows():
    def build():
        rows = rows_of_one_array()
        return {"rows": rows, "shuffled": random.Random(0).sample(rows, len(rows))}

    assert estimated_share_of_true_size(build) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        (
            "kept = {}",
            """
            for _ in range(32):
                for row in np.ones((64, 2048), np.uint8):
                    kept[len(kept)] = row  # here
            """,
        ),
        (
            """
            kept = []
            class Node:
                def __init__(self, parent=None):
                    self.parent, self.data = parent, np.ones(1024, np.uint8)
                    self.children = None if parent else [Node(self) for _ in range(3)]
            """,
            """
            for _ in range(850):
                kept.append(Node())  # here
            """,
        ),
    ],
    ids=["rows", "trees"],
)
def test_a_leak_that_outgrows_the_sample_keeps_its_rate_and_gets_no_second_finding(setup, body):
    finding = the_finding(watch(Leak("kept", setup, body, epochs=20)))

    assert finding.holder == "kept"
    assert finding.growth_bytes == pytest.approx(4.3 * MIB, rel=0.2)
    assert line_of(finding).endswith("# here")


@pytest.mark.parametrize("index", first_only(1501, 0, 8, 50))
def test_one_growing_entry_is_named_whether_or_not_the_sample_has_it(index):
    setup = "bins = [[0] * 3 for _ in range(3000)]"

    assert_named(Leak("bins[*]", setup, f"bins[{index}].append(chunk())  # here"))


@pytest.mark.slow
def test_a_misjudged_sample_hides_no_leak_beside_a_named_one():
    index = runs_for(20_000, SAMPLE)[0].start
    setup = "log = []; bins = [[] for _ in range(20_000)]"
    body = f"log.append(chunk()); bins[{index}].append(chunk())"

    findings = watch(Leak("bins[*]", setup, body, epochs=12)).report.findings

    assert sorted(finding.holder[:4] for finding in findings) == ["bins", "log"]


@pytest.mark.parametrize(
    "body",
    [
        "chosen.extend(pool.pop() for _ in range(2000))",
        "chosen.extend((each, 0.5) for each in random.choices(pool, k=2000))",
        "chosen.extend(random.choices(pool, k=20_000))",
    ],
    ids=["moved", "paired", "drawn"],
)
def test_a_growing_list_of_samples_that_exist_anyway_is_no_leak(body):
    setup = """
        random.seed(0)
        pool = [np.ones(4000, np.uint8) for _ in range(30_000)]
        chosen, recent = [], collections.deque(maxlen=50)
    """
    body += "; recent.append(np.ones(150_000, np.uint8))"

    guard = watch(Leak("", setup, body, epochs=12), imports="import collections, random")

    assert not guard.report.findings


def test_a_list_of_another_lists_entries_is_told_from_one_of_its_own():
    pool = [Node() for _ in range(ENTRIES)]
    held = {"drawn": pool[::2], "own": [Node() for _ in range(ENTRIES)]}

    holdings = census_of(held).holdings

    assert holdings["held", "['drawn']"].borrowed
    assert not holdings["held", "['own']"].borrowed
