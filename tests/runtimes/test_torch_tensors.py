"""Every kind of torch tensor and model is sized, and none of its code runs."""

import gc
import warnings
import weakref

import pytest

from tests.measure.walking import MIB, census_of, size_of

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta|prototype)")


def block():
    return torch.ones(512, 512)


def fake():
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode().from_tensor(block())


TENSORS = {
    "plain": (block, 1),
    "view": (lambda: block()[0, :2], 1),
    "expanded": (lambda: torch.ones(1).expand(MIB), 0),
    "two views": (lambda: block().chunk(2), 1),
    "bfloat16": (lambda: block().bfloat16(), 0.5),
    "inference": (torch.inference_mode()(block), 1),
    "coo": (lambda: block().to_sparse(), 5),
    "csr": (lambda: block().to_sparse_csr().clone(), 3),
    "csc": (lambda: block().to_sparse_csc().clone(), 3),
    "meta": (lambda: block().to("meta"), 0),
    "fake": (fake, 0),
    "lazy": (nn.UninitializedParameter, 0),
    "quantised": (lambda: torch.quantize_per_tensor(block(), 1.0, 0, torch.qint8), 0.25),
    "nested": (lambda: torch.nested.nested_tensor([block(), block()[:256]]), 1.5),
    "jagged": (lambda: torch.nested.nested_tensor([block(), block()], layout=torch.jagged), 2),
    "mkldnn": (lambda: block().to_mkldnn() if torch.backends.mkldnn.is_available() else block(), 1),
}


@pytest.mark.parametrize(("make", "mebibytes"), TENSORS.values(), ids=TENSORS)
def test_a_tensor_is_charged_the_memory_that_it_keeps(make, mebibytes):
    held = [make()]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        size = size_of(held, garbage=True)

    assert size == pytest.approx(mebibytes * MIB, abs=MIB / 50)


def test_no_hook_of_a_tensor_subclass_runs():
    calls = []

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return cls._make_wrapper_subclass(
                cls,
                inner.shape,
                dispatch_sizes_strides_policy="sizes",
                dispatch_device=True,
                dispatch_layout=True,
            )

        def __init__(self, inner):
            self.inner, self.itself = inner, self

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            calls.append(function)

    traced = block().as_subclass(Traced)
    held = [traced, Wrapper(Wrapper.__new__(Wrapper, block())), Wrapper(block())]
    calls.clear()

    assert size_of(held, garbage=True) == pytest.approx(2 * MIB, rel=0.02)
    assert calls == []


@pytest.mark.recent_torch
def test_no_active_mode_sees_a_walk():
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)

    model = nn.Linear(512, 512)
    held = [block().to_sparse(), model(block()).relu()]
    with Functions(), Operators():
        size = size_of(held, model=model)

    assert size == pytest.approx(7 * MIB, rel=0.02)
    assert calls == []


def linear():
    return nn.Sequential(nn.Linear(512, 512, bias=False), nn.ReLU())


MODELS = {
    "plain": (linear, 1),
    "meta": (lambda: linear().to("meta"), 0),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(512), nn.LazyBatchNorm1d()), 0),
    "tied": (lambda: nn.Sequential(*[linear()] * 3), 1),
    "compiled": (lambda: torch.compile(linear(), backend="eager"), 1),
    "scripted": (lambda: torch.jit.script(linear()), 1),
    "traced": (lambda: torch.jit.trace(linear(), block()), 1),
    "parametrised": (lambda: nn.utils.parametrizations.spectral_norm(linear()[0]), 1),
}


@pytest.mark.parametrize(("make", "mebibytes"), MODELS.values(), ids=MODELS)
def test_a_models_parameters_are_credited_and_charged_to_no_holder(make, mebibytes):
    if not hasattr(torch.jit, "script") and "jit" in make.__code__.co_names:
        pytest.skip("this torch has no TorchScript")
    model = make()

    census = census_of(list(model.parameters()), model=model)

    credited = census.breakdown["cpu"].parameters if "cpu" in census.breakdown else 0
    assert credited == mebibytes * MIB
    assert ("held",) not in census.holdings


def test_a_quantised_model_is_known_to_hold_more_than_can_be_sized():
    model = torch.ao.quantization.quantize_dynamic(linear())

    assert not census_of(model=model).holdings["model",].sized


def test_the_breakdown_tells_the_models_parts_apart():
    model = linear()
    model.register_buffer("table", block())
    optimizer = torch.optim.Adam(model.parameters())
    model(block()).sum().backward()
    optimizer.step()

    parts = census_of(block(), model=model, optimizers=[optimizer]).breakdown["cpu"]

    assert (parts.parameters, parts.buffers, parts.gradients) == (MIB, MIB, MIB)
    assert parts.optimizer_state == pytest.approx(2 * MIB, abs=16)
    assert parts.other_tensors >= MIB


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_forward_is_not_run_again(reentrant):
    from torch.utils.checkpoint import checkpoint

    model, forwards = linear(), []
    model.register_forward_pre_hook(lambda *_: forwards.append(1))
    loss = checkpoint(model, block().requires_grad_(), use_reentrant=reentrant).sum()

    holding = census_of(loss, model=model).holdings["held",]

    assert len(forwards) == 1
    assert holding.graph_size == pytest.approx(MIB, rel=0.05)
    loss.backward()
    assert model[0].weight.grad is not None


@pytest.mark.recent_torch
def test_saved_tensors_are_not_unpacked():
    unpacked = []
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpacked.append):
        loss = block().requires_grad_().sin().sum()

    assert size_of(loss) == pytest.approx(2 * MIB, rel=0.05)
    assert unpacked == []


def test_a_walk_keeps_no_tensor_or_graph_alive():
    model, batch = linear(), block()
    held = [model(batch).sum()]
    references = [weakref.ref(each) for each in (model, model[0].weight, batch, held[0])]
    gc.disable()
    try:
        census_of(held, model=model, garbage=True)
        del model, batch, held
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_distributed_tensor_is_sized_by_its_local_shard():
    fake_group = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    sharding = pytest.importorskip("torch.distributed.tensor")
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=fake_group.FakeStore())
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (4,))
        model = nn.Module()
        weight, kept = (
            sharding.DTensor.from_local(block(), mesh, [sharding.Shard(0)]) for _ in range(2)
        )
        model.weight = nn.Parameter(weight)
        census = census_of(kept, model=model)
    finally:
        torch.distributed.destroy_process_group()

    assert kept.shape == (2048, 512)
    assert census.breakdown["cpu"].parameters == MIB
    assert census.holdings["held",].size == pytest.approx(MIB, rel=0.01)
