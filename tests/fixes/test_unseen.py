"""No ordinary program can tell that a safe fix has run, and no fix touches what training uses."""

import random

import numpy as np
import pytest

import memguard
from memguard.fixes.detach import Reach, detach
from memguard.records.units import MIB
from tests.findings import the_finding
from tests.programs import TORCH, result_of, write_program

torch = pytest.importorskip("torch")


def watched(each_epoch, *subject, epochs=12, **options):
    with memguard.watch(*subject or [None], log_dir=None, **options) as guard:
        for _ in guard.epochs(range(epochs)):
            each_epoch()
    return the_finding(guard)


def test_labels_keyed_by_id_stay_right():
    kept, labels = [], {}

    def keep():
        kept.append(np.ones(MIB, "u1"))
        labels[id(kept[-1])] = len(kept)

    assert watched(keep, fix="safe").status == "fixed"
    assert [labels[id(array)] for array in kept] == list(range(1, 13))


@pytest.mark.recent_torch
@pytest.mark.parametrize(("fix", "moves"), [("safe", False), (["spill"], True)])
def test_safe_leaves_values_whose_addresses_the_program_keeps(fix, moves):
    kept, labels = [], {}

    def keep():
        kept.append(torch.ones(MIB))
        labels[kept[-1].data_ptr(), "train"] = len(kept)

    (result,) = watched(keep, fix=fix).fixes
    assert result.applied == moves
    assert moves or "addresses the program keeps" in result.note
    assert moves or [labels[t.data_ptr(), "train"] for t in kept] == list(range(1, 13))


@pytest.mark.recent_torch
def test_a_tensor_that_resizes_goes_on_and_is_not_called_fixed():
    log = torch.empty(0, 2**20)
    # Each resize frees the old block, and a used heap may really be fragmented by that.
    options = {"fix": "safe", "ignore": ["fragmentation"]}
    finding = watched(lambda: log.resize_(len(log) + 1, 2**20)[-1].fill_(1), **options)
    assert (log.sum(), finding.status) == (12 * 2**20, "confirmed")


@pytest.mark.slow
@pytest.mark.recent_torch
def test_a_bank_that_is_edited_in_place_is_not_called_fixed():
    """In a process of its own, since only resident memory shows it."""
    program = write_program("""
    import json, memguard, torch

    bank = []
    with memguard.watch(None, fix="safe") as guard:
        for _ in guard.epochs(range(20)):
            for entry in bank:
                entry.mul_(0.99)
            bank.extend(torch.ones(2**18) for _ in range(4))
    (finding,) = guard.report.findings
    print(json.dumps([finding.status, finding.fixes[0].applied]))
    """)
    assert result_of(program, preload=TORCH) == ["confirmed", True]


def test_a_spill_stays_fixed_when_temporaries_leave_more_of_the_heap_idle():
    program = write_program("""
    import json, memguard, numpy as np

    kept, statuses = [], []
    with memguard.watch(None, fix="safe") as guard:
        for epoch in guard.epochs(range(20)):
            scratch = [np.ones(60_000, "u1") for _ in range(500 if epoch > 12 else 0)]
            kept.append(np.ones(2**21, "u1"))
            del scratch
            statuses += [finding.status for finding in guard.report.findings]
    print(json.dumps(statuses))
    """)
    statuses = result_of(program, MALLOC_TRIM_THRESHOLD_=str(2**28))
    assert set(statuses[statuses.index("fixed") :]) == {"fixed"}


def used_up(make=lambda x: x):
    """A tensor whose graph a backward pass has been through."""
    torch.manual_seed(0)
    tensor = make(torch.nn.Linear(4, 4)(torch.ones(2, 4)).tanh())
    tensor.square().sum().backward()
    return tensor


@pytest.mark.recent_torch
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x[:, 0], torch.sum])
def test_a_detached_tensor_behaves_as_before(make):
    def facts(tensor):
        (gradient,) = torch.autograd.grad((3 * tensor).sin().sum(), tensor)
        with pytest.raises(RuntimeError, match="a second time"):
            tensor.sum().backward()
        described = repr(tensor), tensor.is_leaf, tensor.requires_grad, tensor._version
        return described, gradient.tolist(), tensor.add_(1).tolist()

    kept = used_up(make)
    with torch.inference_mode():
        assert detach([kept], Reach.UNSEEN).applied

    assert kept.grad_fn.next_functions[0][0].next_functions == ()
    assert not detach([kept], Reach.UNSEEN).applied
    assert facts(kept) == facts(used_up(make))


@pytest.mark.recent_torch
@pytest.mark.parametrize("held", [["features"], ["pooled"], ["features", "pooled"]])
def test_a_gradient_between_two_kept_tensors_is_still_there(held):
    kept = {"features": used_up()}
    kept["pooled"] = kept["features"].sum(0)

    detach([kept[name] for name in held], Reach.UNSEEN, stored=kept.values())

    assert torch.autograd.grad(kept["pooled"].sum(), kept["features"])[0].sum() == 8


@pytest.mark.recent_torch
@pytest.mark.parametrize("reach", Reach)
def test_a_view_that_retains_its_gradient_stops_no_other_tensor(reach):
    view, plain = used_up(lambda x: x[0]), used_up()
    view.retain_grad()

    note = detach([view, plain], reach).note

    assert note == "detached 1 tensor; left alone 1 tensor with retain_grad() or a hook"


@pytest.mark.recent_torch
@pytest.mark.parametrize(("fix", "requires_grad"), [("safe", True), (["detach", "spill"], False)])
def test_kept_features_lose_their_graphs_and_then_move_to_disk(fix, requires_grad):
    net, features = torch.nn.Linear(64, 64), []

    def keep():
        features.append(net(torch.ones(8192, 64)))
        features[-1].square().mean().backward()

    finding = watched(keep, net, fix=fix)
    assert finding.status == "fixed"
    assert {result.name for result in finding.fixes if result.applied} == {"detach", "spill"}
    assert features[0].requires_grad == requires_grad


@pytest.mark.parametrize("pattern", ["optimizer.state", "*"])
@pytest.mark.parametrize("is_given", [True, False], ids=["watched", "unknown to memguard"])
def test_drop_takes_only_the_state_of_parameters_that_are_gone(pattern, is_given):
    net = torch.nn.Linear(1024, 512)
    optimizer = torch.optim.Adam(net.parameters())

    def replace_and_step():
        net.weight = torch.nn.Parameter(net.weight.detach().clone())
        optimizer.param_groups[0]["params"][0] = net.weight
        optimizer.zero_grad()
        net(torch.ones(4, 1024)).square().mean().backward()
        optimizer.step()

    with memguard.watch(net, optimizer if is_given else None, drop=pattern, log_dir=None) as guard:
        for _ in guard.epochs(range(12)):
            replace_and_step()
    assert optimizer.state[net.bias]["step"] == 12
    assert len(optimizer.state) == 2


def test_drop_leaves_parameter_groups_and_the_layers_that_they_train():
    net, heads = torch.nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net.heads = heads
    with memguard.watch(net, optimizer, drop="*", log_dir=None) as guard:
        for _ in guard.epochs(range(12)):
            heads.append(torch.nn.Linear(512, 512))
            optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(2**18))]})
            optimizer.param_groups[-1]["params"] += heads[-1].parameters()
    assert (len(heads), len(optimizer.param_groups)) == (12, 13)
    assert {fix.applied for f in guard.report.findings for fix in f.fixes} == {False}


def test_drop_is_not_offered_for_data_on_its_way_to_the_model():
    class Shuffled(torch.utils.data.IterableDataset):
        def __iter__(self):
            waiting = []
            while True:
                waiting.append(torch.ones(2**18))
                yield random.choice(waiting)

    batches = iter(Shuffled())
    finding = watched(lambda: next(batches) is None)
    assert "waiting" in finding.holder
    assert not [hint for hint in finding.fix_hints if "drop" in hint]
