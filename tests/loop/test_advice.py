"""The advice for a named holder fits what it holds."""

import collections
import dataclasses
import itertools
import os
import sys
import types

import pytest

import memguard
from memguard.records.units import MIB
from memguard.reporting.text import format_finding
from tests.findings import line_of, the_finding
from tests.programs import run_python, write_program

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")


def finding_of(net, each_epoch, optimizer=None):
    with memguard.watch(net, optimizer, log_dir=None) as guard:
        for _ in guard.epochs(range(7)):
            each_epoch()
    return the_finding(guard)


def test_arrays_are_called_arrays():
    kept = []
    finding = finding_of(torch.nn.Linear(1, 1), lambda: kept.append(np.ones(MIB)))
    assert "7 arrays" in finding.evidence


def test_a_list_that_one_hook_fills_is_not_put_down_to_registering():
    def attach(net):
        seen = []
        net.register_forward_hook(lambda *call: seen.append(call[-1].detach()))
        return net

    net = attach(torch.nn.Linear(1, 1024))
    assert "clear the list" in finding_of(net, lambda: net(torch.ones(1024, 1))).help


def test_detach_is_not_advised_for_tensors_that_outweigh_their_graphs():
    net, kept = torch.nn.Linear(1, 1024), []
    finding = finding_of(net, lambda: kept.append(net(torch.ones(1024, 1))))
    assert "clear the list" in finding.help
    assert not any("graphs" in hint for hint in finding.fix_hints)


def test_a_cycle_is_named_also_inside_another_iterator():
    batches = enumerate(itertools.cycle(torch.ones(MIB) for _ in range(99)))
    finding = finding_of(torch.nn.Linear(1, 1), lambda: next(batches))
    assert "itertools.cycle" in finding.help
    assert "itertools.cycle(" in line_of(finding)


def test_pruning_masks_are_not_taken_for_forgotten_hooks():
    net = torch.nn.Linear(512, 512)

    def prune_more():
        prune.global_unstructured([(net, "weight")], prune.RandomUnstructured, amount=0.01)

    finding = finding_of(net, prune_more)
    assert "prune.remove" in finding.help
    assert "global_unstructured" in line_of(finding)


@pytest.mark.parametrize("rows", [itertools.repeat(512), itertools.count(512)], ids=["same", "new"])
def test_an_optimizer_is_told_to_forget_only_the_replaced_parameters(rows):
    """With the same shape, their state also looks like copies of the weights."""
    net = torch.nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(net.parameters())

    def replace_and_step():
        net.weight = torch.nn.Parameter(torch.ones(next(rows), 512))
        optimizer.param_groups[0]["params"] = [net.weight]
        net.weight.sum().backward()
        optimizer.step()

    finding = finding_of(net, replace_and_step, optimizer)
    assert (finding.kind, finding.holder) == ("holder-growth", "optimizer.state")
    assert "state.pop(old" in finding.help


def test_an_optimizers_history_is_not_to_be_cleared():
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters())
    history = optimizer.state[net.weight].setdefault("history", [])
    finding = finding_of(net, lambda: history.append(torch.ones(MIB)), optimizer)
    assert "do not clear them" in finding.help


def test_another_dict_called_state_may_be_cleared():
    net = torch.nn.Linear(1, 1)
    net.state = collections.defaultdict(list, optimizer=torch.optim.SGD(net.parameters()))
    finding = finding_of(net, lambda: net.state.setdefault(len(net.state), torch.ones(MIB)))
    assert "clear the dict" in finding.help


Pair = collections.namedtuple("Pair", "id logits")


@dataclasses.dataclass(slots=True)
class Result:
    probs: object
    dataset: object = None


def large():
    return torch.ones(MIB // 4)


def help_for(make, net=None):
    kept = []
    return finding_of(net or torch.nn.Linear(1, 1), lambda: kept.append(make())).help


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: {"step": 1, "logits": large(), "labels": torch.ones(8)}, "['logits']"),
        (lambda: (1, "name", np.ones(MIB)), "[2]"),
        (lambda: Pair(1, large()), ".logits"),
        (lambda: {"id": 1, "out": (torch.ones(3), {"n": 1, "h": large()})}, "['out'][1]['h']"),
        (lambda: types.SimpleNamespace(ids=torch.ones(9), past=[large(), large()]), ".past"),
        (lambda: {"id": 1, "page": os.urandom(MIB).hex()}, "['page']"),
    ],
)
def test_the_field_that_has_nearly_all_of_a_record_is_named(make, field):
    advice = help_for(make)
    assert advice.startswith(f"kept[*]{field} holds 99%")
    assert "clear" not in advice


def test_what_all_records_share_is_not_their_large_field():
    dataset = np.ones(16 * MIB, "u1")
    assert help_for(lambda: Result(large(), dataset)).startswith("kept[*].probs holds")


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: (large(), large()), "clear the list"),
        (lambda: dict(zip("ab", torch.ones(64, 4096), strict=False)), "store a .clone() of"),
    ],
    ids=["even", "one storage"],
)
def test_no_field_is_named_if_dropping_it_would_leave_much(make, advice):
    assert help_for(make).startswith(advice)


@pytest.mark.parametrize(("ones", "copy"), [(torch.ones, "clone"), (np.ones, "copy")])
def test_a_field_that_is_a_view_is_to_be_copied(ones, copy):
    advice = help_for(lambda: {"id": 1, "first": ones((64, 4096))[0]})
    assert advice.startswith("kept[*]['first']")
    assert f"store value.{copy}()" in advice


def test_every_field_that_carries_the_graph_is_named():
    net = torch.nn.Sequential(torch.nn.Linear(1, 1024), torch.nn.Tanh())

    def scores():
        out = net(torch.ones(256, 1))
        return {"labels": torch.ones(256), "loss": out.mean(), "top": out.max()}

    advice = help_for(scores, net)
    assert advice.startswith("kept[*]['loss'] and kept[*]['top'] each carry the graph")


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_death_by_records_names_their_large_field():

    source = """
    import resource, numpy as np, psutil
    limit = psutil.Process().memory_info().data + 200 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    rows = []
    for number in range(400):
        rows.append({"id": number, "first": np.ones((256, 1024))[0]})
    """
    said = run_python("-m", "memguard", "run", write_program(source)).stderr
    assert "program.py:7, rows[*]['first'] holds 99% of this, as a view" in said


def holders_of_many(store):
    """So many that a walk reads only samples of them."""
    first, second = [], {}

    def each_epoch():
        for _ in range(4000):
            first.append(row := np.ones(256))
            second[len(second)] = store(row)

    with memguard.watch(None, log_dir=None) as guard:
        for _ in guard.epochs(range(8)):
            each_epoch()
    return [finding.holder for finding in (*guard.report.findings, *guard.report.notes)]


@pytest.mark.parametrize("store", [lambda row: row, lambda row: (1, row)], ids=["same", "wrapped"])
def test_two_routes_to_the_same_objects_are_one_finding(store):
    assert holders_of_many(store) in (["first"], ["second"])


def test_two_holders_that_gain_alike_are_two_findings():
    assert sorted(holders_of_many(np.copy)) == ["first", "second"]


@pytest.mark.parametrize(("trains", "when"), [(True, "training"), (False, "the loop")])
def test_a_loop_is_called_training_only_if_it_has_an_optimizer(trains, when):
    net, kept = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(net.parameters()) if trains else None
    finding = finding_of(net, lambda: kept.append(large()), optimizer)
    assert f"during {when}\n" in format_finding(finding)
