"""Clearing the session as each fit ends stops the growth and keeps the program working."""

import sys
from importlib.util import find_spec

import psutil
import pytest

from memguard.fixes.clear_session import clear_session
from memguard.records.units import KIB
from tests.programs import KERAS, result_of

LOOP = """
import importlib, json, sys
import numpy as np, psutil
from memguard.fixes.clear_session import clear_session
from memguard.fixes.weaken import weaken

keras = importlib.import_module(sys.argv[1])
x = np.ones((8, 128), "float32")
heap, applied, names = [], [], []

class Clear(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        weaken()  # before TensorFlow 2.22 the gradient registry would keep every graph
        applied.append(clear_session().applied)
        heap.append(psutil.heap_info().heap_used + psutil.heap_info().mmap_used)

keras.mixed_precision.set_global_policy("float64")
keras.utils.disable_interactive_logging()
for _ in range(6):
    model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(128)])
    model.compile("adam", "mse")
    model.fit(x, x, callbacks=[Clear()], verbose=0)
    names.append(model.layers[-1].name)
loss = model.evaluate(x, x, verbose=0)
model.fit(x, x, epochs=2, verbose=0)
print(json.dumps({
    "applied": applied,
    "heap": heap,
    "names": names,
    "losses": [loss, model.evaluate(x, x, verbose=0)],
    "settings": [model.layers[-1].dtype, keras.utils.is_interactive_logging_enabled()],
}))
"""


@pytest.fixture(
    scope="module",
    params=["keras tensorflow", "keras torch", "keras jax", "tf_keras tensorflow"],
)
def loop(request, tmp_path_factory):
    package, backend = request.param.split()
    if not all(map(find_spec, (package, backend))) or not hasattr(psutil, "heap_info"):
        pytest.skip(f"needs {package}, {backend} and heap counters")
    program = tmp_path_factory.mktemp("loop") / "loop.py"
    program.write_text(LOOP)
    return result_of(program, package, preload=KERAS, KERAS_BACKEND=backend)


@pytest.mark.slow
def test_the_heap_goes_flat(loop):
    assert loop["applied"] == [True] * 6
    assert (loop["heap"][-1] - loop["heap"][2]) / 3 < 128 * KIB


@pytest.mark.slow
def test_the_same_model_still_evaluates_and_learns(loop):
    before, after = loop["losses"]

    assert after < before


@pytest.mark.slow
def test_settings_are_kept_and_layer_names_stay_unique(loop):
    assert loop["settings"] == ["float64", False]
    assert loop["names"] == ["dense", *(f"dense_{number}" for number in range(1, 6))]


@pytest.fixture
def keras():
    keras = pytest.importorskip("keras")
    yield keras
    keras.backend.clear_session(free_memory=False)


def test_the_global_random_stream_goes_on(keras):
    def draws(between):
        keras.utils.set_random_seed(0)
        first = float(keras.random.normal(()))
        between()
        return first, float(keras.random.normal(()))

    if draws(lambda: None) != draws(lambda: None):
        pytest.skip("this Keras cannot seed its global stream")
    assert draws(clear_session) == draws(lambda: None)


def test_the_distribution_and_open_scopes_are_kept(keras):
    # The TensorFlow backend cannot construct one, and only its identity matters here.
    distribution = object.__new__(keras.distribution.DataParallel)
    keras.distribution.set_distribution(distribution)

    with keras.saving.custom_object_scope({"mine": abs}), keras.name_scope("outer"):
        assert clear_session().applied
        assert keras.saving.get_registered_object("mine") is abs

    assert keras.distribution.distribution() is distribution


def test_it_declines_inside_a_distribution_scope(keras):
    tf = pytest.importorskip("tensorflow")
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        attempt = clear_session()

    assert not attempt.applied
    assert "tf.distribute scope" in attempt.note


def test_it_declines_while_a_graph_is_built(keras):
    with pytest.importorskip("tensorflow").Graph().as_default():
        assert "building a graph" in clear_session().note


def test_it_declines_without_keras(monkeypatch):
    for name in ("keras", "tf_keras"):
        monkeypatch.delitem(sys.modules, name, raising=False)

    assert clear_session().note == "keras is not imported"
