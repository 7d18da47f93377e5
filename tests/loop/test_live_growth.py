"""Growth of the model, the optimizer and the graph that are in training."""

import copy
import gc

import pytest

import memguard
from memguard.records.units import MIB
from tests.findings import the_finding, what

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore::memguard.LeakWarning")


@pytest.fixture(autouse=True)
def _no_garbage():
    gc.collect()


def layer():
    """Of 1 MiB."""
    return nn.Linear(512, 512, bias=False)


def take_step(net, optimizer):
    sum(parameter.sum() for parameter in net.parameters() if parameter.requires_grad).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_adapters_added_without_end_are_named_with_their_optimizer_state_and_never_fixed():
    net = nn.ModuleDict({"base": layer(), "adapters": nn.ModuleList()})
    optimizer = torch.optim.Adam(net.parameters())
    with memguard.watch(net, optimizer, fix="aggressive", drop="*") as guard:
        for _ in guard.epochs(range(9)):
            net.adapters.append(layer())
            optimizer.add_param_group({"params": net.adapters[-1].parameters()})
            take_step(net, optimizer)
    finding = the_finding(guard)
    assert (finding.holder, finding.fixes, finding.fix_hints) == ("model.adapters", (), ())
    assert finding.growth_bytes == pytest.approx(3 * MIB, rel=0.05)


def test_copies_that_become_submodules_are_found():
    net = nn.Sequential(layer())
    with memguard.watch(net) as guard:
        for epoch in guard.epochs(range(9)):
            setattr(net, f"teacher{epoch}", copy.deepcopy(net[0]))
    assert what(the_finding(guard))[:2] == ("holder-growth", "model")


def test_the_state_of_replaced_parameters_is_found_and_no_fix_takes_the_rest():
    net = nn.Sequential(layer(), layer())
    optimizer = torch.optim.Adam(net.parameters())
    with memguard.watch(net, optimizer, drop="optimizer.state") as guard:
        for _ in guard.epochs(range(9)):
            net[0].weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(net[0].weight + 0)
            take_step(net, optimizer)
    assert the_finding(guard).holder == "optimizer.state"
    assert optimizer.state[net[1].weight]["step"] == 9


@pytest.mark.parametrize("is_given", [True, False], ids=["with the optimizer", "without it"])
def test_gradual_unfreezing_is_quiet(is_given):
    net = nn.Sequential(*(layer() for _ in range(10))).requires_grad_(False)
    optimizer = torch.optim.Adam(net[9].requires_grad_().parameters())
    with memguard.watch(net, optimizer if is_given else None) as guard:
        for epoch in guard.epochs(range(9)):
            optimizer.add_param_group({"params": net[8 - epoch].requires_grad_().parameters()})
            take_step(net, optimizer)
    assert guard.report.findings + guard.report.notes == []


def test_a_search_over_ever_larger_models_is_quiet():
    for depth in range(1, 9):
        net = nn.Sequential(*(layer() for _ in range(depth)))
        with memguard.watch(net) as guard:
            list(guard.epochs(range(2)))
    assert guard.report.findings == []


def test_a_recurrent_state_that_is_never_backpropagated_through():
    cell, state = nn.GRUCell(64, 64), torch.zeros(16, 64)
    with memguard.watch(cell) as guard:
        for _ in guard.epochs(range(8)):
            for _ in range(10):
                for _ in range(30):
                    state = cell(torch.ones(16, 64), state)
                guard.step()
    assert what(the_finding(guard)) == ("graph-retained", "state", "train")


def test_hooks_of_one_call_are_one_cause_in_the_phase_in_which_they_store():
    def spy_on(module):
        inputs, outputs = [], []
        module.register_forward_pre_hook(lambda _, x: inputs.append(x[0].detach().clone()))
        module.register_forward_hook(lambda _, x, y: outputs.append(y.detach()))

    net = nn.Sequential(layer(), layer())
    with memguard.watch(net) as guard:
        for _ in guard.epochs(range(8)):
            for _ in range(4):
                net(torch.ones(32, 512))
                guard.step()
            with guard.phase("epoch_end"):
                for module in net:
                    spy_on(module)
    holder = "model[*].{_forward_hooks,_forward_pre_hooks}"
    assert what(the_finding(guard)) == ("holder-growth", holder, "train")
