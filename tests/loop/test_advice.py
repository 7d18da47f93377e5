"""The advice for a named holder fits what it holds."""

import collections
import itertools

import pytest

import memguard
from memguard.records.units import MIB
from tests.findings import line_of, the_finding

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


def test_another_dict_called_state_may_be_cleared():
    net = torch.nn.Linear(1, 1)
    net.state = collections.defaultdict(list, optimizer=torch.optim.SGD(net.parameters()))
    finding = finding_of(net, lambda: net.state.setdefault(len(net.state), torch.ones(MIB)))
    assert "clear the dict" in finding.help
