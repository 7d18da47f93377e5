"""A leak is named whichever library's data it keeps."""

import pytest

from tests.findings import line_of, the_finding
from tests.measure.leaking import Leak, assert_named, cases, small_heap, watch  # noqa: F401

pytest.importorskip("numpy")
pytestmark = pytest.mark.usefixtures("small_heap")

# What only the counters can size starts its rises anew when anything else in the process is freed.
ROOM_FOR_A_DIP = 12  # epochs

TORCH = {
    "imports": "import torch\ndef block(): return torch.ones(2**18)",
    "model": "torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())",
}
OF_TORCH = {
    "attribute of a module": Leak(
        "model[1].seen", "model[1].seen = []", "model[1].seen.append(block())  # here"
    ),
    "view": Leak("firsts", "firsts = []", "firsts.append(block()[0])  # here"),
    "array over a tensor": Leak(
        "firsts", "firsts = []", "firsts.append(block()[:2].numpy())  # here"
    ),
    "tensor over an array": Leak(
        "kept", "kept = []", "kept.append(torch.from_numpy(chunk()))  # here"
    ),
    "keys": Leak("index", "index = {}", "index[block()] = epoch  # here"),
    "concatenation": Leak(
        "bank", "bank = torch.empty(0)", "bank = torch.cat([bank, block()])  # here"
    ),
    "sparse": Leak("kept", "kept = []", "kept.append(torch.ones(MIB // 12).to_sparse())  # here"),
    "storage": Leak("kept", "kept = []", "kept.append(block().untyped_storage())  # here"),
    "distribution": Leak(
        "policies",
        "policies = []",
        "policies.append(torch.distributions.Bernoulli(block()))  # here",
    ),
    "attribute of a parameter": Leak(
        "model[0].weight.past",
        "model[0].weight.past = []",
        "model[0].weight.past.append(block())  # here",
    ),
    "attribute of a tensor": Leak(
        "losses",
        "losses = []",
        """
        loss = torch.zeros(())
        loss.per_sample = block()
        losses.append(loss)  # here
        """,
    ),
    "forward hooks": Leak(
        "model[0]._forward_hooks",
        "",
        "model[0].register_forward_hook(lambda *_, mask=block(): None)  # here",
    ),
    "hooks on a parameter": Leak(
        "model[0].weight._backward_hooks",
        "",
        "model[0].weight.register_hook(lambda grad, mask=block(): grad)  # here",
    ),
    "list that a hook fills": Leak(
        "model[0]._forward_hooks[*].<closure>.outputs",
        """
        def spy(layer):
            outputs = []
            layer.register_forward_hook(lambda *_: outputs.append(block()))  # here
        spy(model[0])
        """,
        "model(torch.ones(4))",
    ),
    "module list": Leak(
        "heads",
        "heads = torch.nn.ModuleList()",
        "heads.append(torch.nn.Linear(512, 512, bias=False))  # here",
    ),
    "module list of the model": Leak(
        "model.heads",
        "model.heads = torch.nn.ModuleList()",
        """
        head = torch.nn.Identity()
        head.scale = block()
        model.heads.append(head)  # here
        """,
    ),
    "list on a custom function's context": Leak(
        "outputs",
        """
        class Masked(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.masks = [block()]
                return x * 2
        outputs = []
        """,
        "outputs.append(Masked.apply(model[0].bias))  # here",
        kind="graph-retained",
    ),
    "graph": Leak(
        "total",
        "total = 0",
        "total = total + model[0](block().view(-1, 4)).sum()  # here",
        kind="graph-retained",
    ),
}

OF_TENSORFLOW = {
    "tensors": Leak("kept", "kept = []", "kept.append(tf.ones(2**18) + 1)  # here"),
    "strings": Leak("kept", "kept = []", "kept.append(tf.constant([bytes(MIB)]))  # here"),
    "variables": Leak("kept", "kept = {}", "kept[epoch] = tf.Variable(tf.ones(2**18))  # here"),
    "ragged": Leak(
        "kept",
        "kept = []",
        "kept.append(tf.RaggedTensor.from_row_splits(chunk(), [0, MIB]))  # here",
    ),
    "tracked list": Leak(
        "model.rows", "model.rows = []", "model.rows.append(tf.ones(2**18))  # here"
    ),
    "tracked dict": Leak(
        "model.rows", "model.rows = {}", "model.rows[str(epoch)] = tf.ones(2**18) + 1  # here"
    ),
}

OF_JAX = {
    "arrays": Leak("kept", "kept = []", "kept.append(jnp.ones(2**18).block_until_ready())  # here"),
    "pytrees": Leak(
        "kept", "kept = []", "kept.append({'out': [jnp.ones(2**18).block_until_ready()]})  # here"
    ),
    "arrays fetched to the host": Leak(
        "kept", "kept = []", "kept.append(np.asarray(jnp.ones(2**18)))  # here"
    ),
}


@cases(OF_TORCH)
def test_torch_data_is_named(leak):
    pytest.importorskip("torch")
    assert_named(leak, **TORCH)


@cases(OF_TENSORFLOW)
def test_tensorflow_data_is_named(leak):
    pytest.importorskip("tensorflow")
    assert_named(leak, imports="import tensorflow as tf", model="tf.Module()")


@cases(OF_JAX)
def test_jax_data_is_named(leak):
    pytest.importorskip("jax")
    assert_named(leak, imports="import jax.numpy as jnp", model="{'w': jnp.ones(4)}")


def test_a_table_is_named_without_its_librarys_attributes():
    pytest.importorskip("scipy")
    leak = Leak(
        "table",
        "table = sparse.csr_matrix((0, MIB // 12))",
        "table = sparse.vstack([table, sparse.csr_matrix(np.ones(MIB // 12))])  # here",
    )
    assert_named(leak, imports="from scipy import sparse")


def test_objects_whose_memory_is_native_are_charged_what_the_counters_show():
    pytest.importorskip("PIL")
    leak = Leak("images", "images = []", "images.append(Image.new('L', (1024, 1024), 9))  # here")
    assert_named(leak, imports="from PIL import Image")


@pytest.mark.parametrize("dip", [2, 4, 5])
def test_memory_freed_elsewhere_only_delays_the_verdict_on_such_objects(dip):
    pytest.importorskip("PIL")
    leak = Leak(
        "images",
        "images, sheet = [], Image.new('L', (2048, 1024), 9)",
        f"""
        images.append(Image.new('L', (1024, 1024), 9))  # here
        if epoch == {dip}:
            sheet.close()
        """,
        epochs=ROOM_FOR_A_DIP,
    )
    assert_named(leak, imports="from PIL import Image")


def test_a_function_that_torch_keeps_compiling_is_named():
    dynamo = pytest.importorskip("torch._dynamo")
    leak = Leak(
        "torch.compile(scale)",
        """
        def scale(x):
            for _ in range(90):
                x = x.sin() * 2
            return x

        scale = torch.compile(scale, backend="eager", dynamic=False)
        """,
        "scale(torch.ones(epoch + 2))",
        "torch.compiler.reset()",
        epochs=ROOM_FOR_A_DIP,
    )

    with dynamo.config.patch(cache_size_limit=leak.epochs):
        findings = watch(leak, **TORCH).report.findings

    assert [(f.kind, f.holder) for f in findings] == [("retracing", leak.holder)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:More than 20 figures")
@pytest.mark.parametrize("open_already", [0, 100])
def test_figures_left_open_are_named_by_their_registry(open_already):
    pytest.importorskip("matplotlib")
    leak = Leak(
        "matplotlib._pylab_helpers.Gcf.figs",
        f"""
        plt.switch_backend("agg")
        def plot(dpi):
            figure = plt.figure(figsize=(4, 4), dpi=dpi)  # here
            figure.gca().plot([1, 2])
            figure.canvas.draw()
            return figure
        for _ in range({open_already}):
            plot(dpi=20)
        """,
        "latest = plot(dpi=250)",
        'plt.close("all")',
        epochs=ROOM_FOR_A_DIP,
    )

    finding = the_finding(watch(leak, imports="import matplotlib.pyplot as plt"))

    assert finding.holder == leak.holder
    assert line_of(finding).endswith("# here")
    assert " entries" in finding.evidence
