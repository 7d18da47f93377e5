import copy
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memguard.measure.layers.step_profile import StepProfile, profile_step

ROWS, WIDTH = 32, 8
ACTIVATION = ROWS * WIDTH * 4


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.ReLU(True))


def gradients(model):
    return [parameter.grad.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("finish", [torch.Tensor.backward, lambda loss: loss, lambda loss: None])
def test_each_storage_is_charged_once_to_the_module_that_saves_it_first(x, finish):
    model = mlp()
    assert profile_step(model, lambda: finish(model(x).sum().exp())) == StepProfile(
        saved_bytes=3 * ACTIVATION + 4,
        by_owner={
            "model[0]": ACTIVATION,
            "model[1]": ACTIVATION,
            "model[3]": ACTIVATION,
            "(outside any module)": 4,
        },
        parameter_bytes=2 * (WIDTH + 1) * WIDTH * 4,
    )


def test_a_view_is_charged_the_storage_that_it_pins(x):
    model = nn.Linear(WIDTH, 1)
    assert profile_step(model, lambda: model(x[:1])).saved_bytes == ACTIVATION


def test_buffers_and_lazy_parameters_are_not_activations(x):
    model = nn.Sequential(nn.LazyLinear(WIDTH), nn.BatchNorm1d(WIDTH))
    batch_statistics = 2 * WIDTH * 4
    profile = profile_step(model, lambda: model(x.requires_grad_()))
    assert profile.saved_bytes == 2 * ACTIVATION + batch_statistics


def test_a_sparse_tensor_is_charged_its_indices_and_values():
    model, graph = nn.Linear(4, 4), torch.eye(4).to_sparse()
    profile = profile_step(model, lambda: torch.sparse.mm(graph, model.weight).sum().backward())
    assert profile.saved_bytes == 2 * 4 * 8 + 4 * 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_saves_only_its_input(x, reentrant):
    model = mlp()
    bare = copy.deepcopy(model)
    x.requires_grad_()
    profile = profile_step(
        model, lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    )
    bare(x).sum().backward()
    assert profile.saved_bytes == ACTIVATION
    assert gradients(model) == gradients(bare)


def test_second_derivatives_are_unchanged(x):
    def penalise(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    model = mlp()
    bare = copy.deepcopy(model)
    x.requires_grad_()
    profile_step(model, lambda: penalise(model))
    penalise(bare)
    assert gradients(model) == gradients(bare)


@pytest.mark.recent_torch
def test_editing_a_saved_tensor_in_place_still_raises_and_no_hook_is_left(x):
    model = mlp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        profile_step(model, lambda: model(x).add_(1).sum().backward())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert model(x).grad_fn._raw_saved_result.unpack_hook is None


def test_a_graph_that_is_never_differentiated_is_freed(x):
    model, outputs = mlp(), []
    profile_step(model, lambda: outputs.append(weakref.ref(model(x).untyped_storage())))
    assert outputs[0]() is None


def test_the_text_lists_the_largest_owners_and_sums_the_rest():
    owners = {f"model[{index}]": 1024 for index in range(12)}
    lines = str(StepProfile(12 * 1024, owners, 2 << 20)).splitlines()
    assert [line.split() for line in (*lines[:3], lines[-1])] == [
        ["parameters", "2.0", "MiB"],
        ["saved", "for", "backward", "12.0", "KiB"],
        ["model[0]", "1.0", "KiB"],
        ["2", "others", "2.0", "KiB"],
    ]


def test_wrong_arguments_are_named(x):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not dict"):
        profile_step({}, print)
    with pytest.raises(TypeError, match=r"step must be a function .* not Tensor"):
        profile_step(mlp(), x)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reversible_depth.py"))


def test_in_the_example_parameters_grow_with_depth_and_reversible_activations_do_not(example):
    shallow, deep = example["profile"](2, True), example["profile"](8, True)
    assert deep.parameter_bytes > 3 * shallow.parameter_bytes
    assert deep.saved_bytes == shallow.saved_bytes < example["profile"](8, False).saved_bytes / 4
    assert deep.by_owner["Reversible"] == 2 * 2048 * example["WIDTH"] * 4


def test_the_examples_reversible_gradients_are_right(example, x):
    models = [example["Network"](3, reversible) for reversible in (True, False)]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model(x).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))
