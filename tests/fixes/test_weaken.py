"""Weakening the gradient registry frees dead graphs and changes nothing for live ones."""

import gc
import sys
import weakref

import numpy as np
import pytest

from memguard.fixes.weaken import weaken
from tests.programs import KERAS, run_python, write_program

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
ops = sys.modules["tensorflow.python.framework.ops"]


@tf.custom_gradient
def square(x):
    """The gradient is that of a cube, so the built-in one cannot be mistaken for it."""
    return x * x, lambda upstream: upstream * 3 * x * x


@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda upstream: upstream * 12


def collect():
    # The finalizers that one collection runs release the rest of a graph.
    gc.collect()
    gc.collect()


def traced_and_weakened(function):
    traced = tf.function(function, input_signature=[tf.TensorSpec([])], autograph=False)
    traced.get_concrete_function()
    assert weaken().applied
    collect()
    return traced


def slope(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: square(x),
        lambda x: rounded(x),
        lambda x: tf.function(lambda y: square(y))(x),
        lambda x: tf.cond(x > 0, lambda: square(x + 0), lambda: x),
        lambda x: tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, square(y)), (0, x))[1],
    ],
    ids=["capturing", "capturing nothing", "nested", "branch", "loop"],
)
def test_a_live_function_keeps_its_gradient(function):
    assert slope(traced_and_weakened(function), tf.constant(2.0)) == 12


def test_second_derivatives_are_kept():
    traced = traced_and_weakened(lambda x: square(x))

    assert slope(lambda x: slope(traced, x), tf.constant(5.0)) == 30


def test_a_saved_model_carries_the_gradient(tmp_path):
    module = tf.Module()
    module.function = traced_and_weakened(lambda x: square(x))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    del module
    weaken()
    collect()

    assert slope(loaded.function, tf.constant(2.0)) == 12


def test_graphs_that_died_before_the_call_are_freed_and_forgotten():
    weaken()
    before = set(ops._gradient_registry.list())
    graph = weakref.ref(tf.function(lambda x: square(x)).get_concrete_function(tf.ones(3)).graph)
    collect()
    assert graph() is not None

    assert weaken().note == "made 1 entry of the gradient registry weak"
    collect()

    assert graph() is None
    assert not weaken().applied
    assert set(ops._gradient_registry.list()) <= before


class Rounding(keras.layers.Dense):
    def call(self, x):
        return square(super().call(x)) + tf.custom_gradient(self.passed_through)(x)

    def passed_through(self, x):
        return tf.identity(x), lambda upstream: upstream * self.units


def fit_three(callbacks):
    kernels, weights = [], []
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((4,)), Rounding(4)])
        model.compile("sgd", "mse")
        model.fit(np.eye(4), np.eye(4), callbacks=callbacks, verbose=0)
        kernels.append(weakref.ref(model.weights[0].value))
        weights.append(model.get_weights()[0])
    del model
    keras.backend.clear_session()
    collect()
    return [kernel() is not None for kernel in kernels], weights


def test_repeated_fits_are_freed_with_the_same_weights():
    alive, weights = fit_three([])
    callback = keras.callbacks.LambdaCallback(on_train_end=lambda _: weaken())
    alive_weakened, weights_weakened = fit_three([callback])

    assert all(alive)
    assert not any(alive_weakened[:-1])  # the callback holds the last model
    assert np.array_equal(weights, weights_weakened)


@pytest.mark.slow
def test_mirrored_training_gives_the_same_weights():
    program = """
import gc, keras, numpy as np, tensorflow as tf
from memguard.fixes.weaken import weaken
device = tf.config.LogicalDeviceConfiguration()
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], [device] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

@tf.custom_gradient
def square(x):
    return x * x, lambda upstream: upstream * 3 * x * x

def train(between):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, activation=square)])
        model.compile("sgd", "mse")
        forward = tf.function(model)
        forward(tf.eye(4))
        model.fit(np.eye(4), np.eye(4), shuffle=False, verbose=0)
        between()
        gc.collect()
        model.fit(np.eye(4), np.eye(4), shuffle=False, verbose=0)

    def gradient(x):
        with tf.GradientTape() as tape:
            y = forward(x)
        return tape.gradient(y, model.weights[0].value)

    gradients = strategy.experimental_local_results(strategy.run(gradient, (tf.eye(4),)))
    return [model.get_weights()[0], *gradients]

print(np.array_equal(train(lambda: None), train(lambda: print(weaken().applied))))
"""
    result = run_python(write_program(program), preload=KERAS)

    assert result.stdout.split() == ["True", "True"], result.stderr


def test_an_unknown_registry_is_declined(monkeypatch):
    monkeypatch.setitem(ops._gradient_registry._registry, "Identity", ("another", "layout"))

    assert weaken().note == "this version of tensorflow has an unknown gradient registry"


def test_it_declines_during_a_trace():
    notes = []
    tf.function(lambda: notes.append(weaken().note), autograph=False)()

    assert notes == ["a function is being traced"]


def test_it_declines_without_tensorflow(monkeypatch):
    monkeypatch.delitem(sys.modules, ops.__name__)

    assert weaken().note == "tensorflow is not imported"
