"""Spilling the holders that real frameworks make."""

import copy
import os

import numpy as np
import pytest

from tests.fixes.spill_support import on_disk, output_of, spill


@pytest.mark.recent_torch
def test_a_metrics_list_states_move_and_compute_the_same():
    torch = pytest.importorskip("torch")
    metric = pytest.importorskip("torchmetrics.classification").BinaryAUROC()
    for _ in range(3):
        metric.update(torch.rand(4, 32, 32), torch.randint(2, (4, 32, 32)))
    twin = copy.deepcopy(metric)

    spill(metric)

    assert all(map(on_disk, metric.preds + metric.target))
    assert metric.compute() == twin.compute()


@pytest.mark.recent_torch
def test_copied_checkpoints_move_and_live_weights_do_not():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(64, 64)
    snapshots = [(0.5, {"state_dict": copy.deepcopy(model.state_dict())}), model.state_dict()]

    spill(snapshots)

    assert on_disk(snapshots[0][1]["state_dict"]["weight"])
    assert not on_disk(model.weight)


def test_keras_tracked_containers_move_without_entering_their_layer():
    layer = pytest.importorskip("keras").layers.Dense(1)
    layer.outputs, layer.cache = [np.ones(999)], {"a": np.ones(999)}

    assert ";" not in spill(layer.outputs, layer.cache).note
    assert on_disk(layer.outputs[0])
    assert on_disk(layer.cache["a"])


def test_tensorflow_wrappers_move_and_can_still_be_checkpointed(tmp_path):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.outputs, module.cache = [tf.Variable(1.0)], {}
    module.outputs.append(tf.ones(999).numpy())
    module.cache["a"] = np.ones(999)

    spill(module.outputs, module.cache)

    assert on_disk(module.outputs[1])
    assert on_disk(module.cache["a"])
    tf.train.Checkpoint(module).write(str(tmp_path / "checkpoint"))


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("tensorflow", "1 tensor whose memory only TensorFlow can move"),
        ("jax", "1 array whose memory only JAX can move"),
        ("torch", "1 tensor with requires_grad"),
    ],
)
@pytest.mark.recent_torch
@pytest.mark.slow
def test_get_weights_moves_on_every_backend(backend, reason, tmp_path):
    pytest.importorskip(backend)
    pytest.importorskip("keras")
    program = """
        import keras
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, use_bias=False)])
        snapshots = [(0.5, model.get_weights()), model(np.ones((64, 64)))]
        print(spill(snapshots).note)
        assert np.array_equal(snapshots[0][1][0], model.get_weights()[0])
        model.set_weights(snapshots[0][1])
    """
    note = output_of(program, tmp_path, env={**os.environ, "KERAS_BACKEND": backend})

    assert note == f"moved 1 array (16.0 KiB) to {tmp_path}; left alone {reason}"
