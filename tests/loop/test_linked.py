"""Leaks whose entries keep one another alive, and soon outgrow a walk."""

import pytest

from memguard.records.units import MIB
from tests.programs import first_only, result_of, write_program

PROGRAM = """
    import collections, json, random, memguard

    class Node:
        def __init__(self, parent=None, size=0):
            self.parent, self.children, self.state = parent, {{}}, b"x" * size

    def expand(node):
        while (move := random.randrange(4)) in node.children:
            node = node.children[move]
        node.children[move] = Node(size=2**13)

    def insert(node, keys):
        for key in keys:
            node = node.setdefault(key, {{}})

    random.seed(0)
    head, root, trie, replay = None, Node(), {{}}, collections.deque([Node()], maxlen=50)
    with memguard.watch(None) as guard:
        for epoch in guard.epochs(range(10)):
            for step in range(20):
                {step}
                guard.step()
    report = guard.report
    found = [[f.holder, f.status, f.growth_bytes, f.help] for f in report.findings + report.notes]
    print(json.dumps(found))
"""


@pytest.mark.parametrize(
    ("step", "holder", "mebibytes"),
    first_only(
        ("replay.append(Node(replay[-1], 2**18))", "replay[*]", 5),
        ("for _ in range(200): head = Node(head, 2**12)", "head", 16.5),
        ("for _ in range(50): expand(root)", "root", 8.2),
        ("for _ in range(100): insert(trie, random.randbytes(20))", "trie", 7.7),
    ),
)
def test_it_is_one_leak_that_no_bound_excuses(step, holder, mebibytes):
    ((found, status, rate, advice),) = result_of(write_program(PROGRAM.format(step=step)))
    assert (found, status) == (holder, "confirmed")
    assert rate == pytest.approx(mebibytes * MIB, rel=0.25)
    assert holder == "trie" or "cut the links" in advice


@pytest.mark.slow
def test_the_branches_of_a_tree_with_named_keys_are_one_leak():
    step = "for _ in range(150): insert(trie, random.choices('abcdefghijklmnopqrstuvwxyz', k=20))"
    found = result_of(write_program(PROGRAM.format(step=step)))
    assert [each[:2] for each in found] == [["trie", "confirmed"]]


def test_a_value_with_several_parts_is_no_chain():
    pytest.importorskip("scipy")
    step = "head = sparse.vstack([head, sparse.csr_matrix(np.ones((1, 20_000)))], format='csr')"
    program = PROGRAM.format(step=step).replace(
        "    with memguard",
        "    import numpy as np; from scipy import sparse; head = sparse.csr_matrix((0, 20_000))\n"
        "    with memguard",
    )
    ((found, status, _, advice),) = result_of(write_program(program))
    assert (found, status, "links" in advice) == ("head", "confirmed", False)
