"""What only the TensorFlow backend does: registries, kernels, strategies and its own errors."""

import gc
import inspect
import re
from pathlib import Path

import pytest

import memguard
from memguard.records.units import MIB
from tests.findings import the_finding, what
from tests.limits import limit_above_now
from tests.programs import KERAS, result_of, write_program

np = pytest.importorskip("numpy")
tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
MemGuard = pytest.importorskip("memguard.keras").MemGuard

X = np.ones((32, 8), "float32")


def build(*layers):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), *layers])
    model.compile("adam", "mse")
    return model


class Calls(keras.layers.Layer):
    """Runs a Python function on each batch, inside the graph."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        done = tf.numpy_function(self.function, [tf.shape(x)[0]], tf.bool, stateful=True)
        with tf.control_dependencies([done]):
            return tf.identity(x)


@pytest.mark.parametrize(("rows", "validation_rows"), [(27, 24), (24, 27)])
def test_an_odd_last_batch_of_training_or_of_validation(rows, validation_rows, wait_for_poll):
    def hungry_for_odd_batches(rows):
        scratch = np.ones(100 * MIB if rows < 8 else MIB, "uint8")
        wait_for_poll()
        return scratch.any()

    guard, validation = MemGuard(), (X[:validation_rows], X[:validation_rows])
    build(Calls(hungry_for_odd_batches)).fit(
        X[:rows], X[:rows], 8, 4, callbacks=[guard], validation_data=validation, verbose=0
    )
    finding = the_finding(guard)
    assert what(finding) == ("batch-spike", None, "train" if rows == 27 else "validation")
    assert finding.retained_bytes == pytest.approx(99 * MIB, rel=0.1)


def test_an_endless_dataset():
    kept, guard = [], MemGuard()
    keeper = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: kept.append(np.ones(MIB, "uint8"))
    )
    data = tf.data.Dataset.from_tensors((X, X)).repeat()
    build().fit(data, steps_per_epoch=200, callbacks=[guard, keeper], verbose=0, shuffle=False)
    finding = the_finding(guard)
    assert (finding.kind, finding.growth_per) == ("holder-growth", "step")


def test_out_of_memory_is_explained_though_keras_calls_no_hook(capsys):
    class Greedy(keras.layers.Layer):
        def call(self, x):
            return x + tf.reduce_sum(tf.random.uniform([tf.shape(x)[0], 2**20, 2**20]))

        def compute_output_shape(self, shape):
            return shape

    guard, model = MemGuard(), build(Greedy())
    model.make_train_function()
    if not inspect.isfunction(model.train_function):
        pytest.skip("this Keras has no plain step function to wrap")
    with pytest.raises(tf.errors.ResourceExhaustedError):
        model.fit(X, X, callbacks=[guard], verbose=0)
    assert re.search(
        r"memguard: out of memory .*\n  where .*during training", capsys.readouterr().err
    )
    assert guard.report.outcome == "out of memory"


@pytest.mark.slow
def test_on_limit_stop_saves_a_model_that_resumes():
    kept = []
    guard = MemGuard(on_limit="stop", memory_limit=limit_above_now(500 * MIB))
    keeper = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: kept.append(np.ones(40 * MIB, "uint8"))
    )
    with pytest.warns(memguard.MemGuardWarning, match="running out"):
        build().fit(X, X, 1, callbacks=[guard, keeper], verbose=0)
    assert guard.report.samples[-1].memory["cpu"].limit.headroom > 0
    (path,) = Path().rglob("*.keras")
    resumed = keras.models.load_model(path)
    assert int(resumed.optimizer.iterations) == len(kept) - 1
    resumed.fit(X, X, 8, verbose=0)
    assert int(resumed.optimizer.iterations) == len(kept) + 3


@pytest.mark.slow
def test_models_kept_from_earlier_fits():
    guard, models = MemGuard(), []
    gc.collect()
    for _ in range(7):
        models.append(build(keras.layers.Dense(2**15), keras.layers.Dense(8)))
        models[-1].fit(X, X, callbacks=[guard], verbose=0)
    assert what(the_finding(guard)) == ("fit-leftover", "models", "between_fits")


REPEATED_FITS = """
    import json, sys
    import keras, numpy as np, psutil, tensorflow as tf
    from memguard.keras import MemGuard

    class Masked(keras.layers.Layer):
        def call(self, x):
            mask = tf.constant(np.ones((2**20, 1), "float32"))

            @tf.custom_gradient
            def straight_through(x):
                return tf.round(x), lambda upstream: upstream * mask[0]

            return straight_through(x)

    guard, x, heap = MemGuard(fix=sys.argv[1], patience=3), np.ones((8, 8), "float32"), []
    for _ in range(8):
        model = None
        keras.backend.clear_session()
        heap.append(psutil.heap_info().heap_used + psutil.heap_info().mmap_used)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), Masked()])
        model.compile("sgd", "mse")
        model.fit(x, x, callbacks=[guard], verbose=0)
    (finding,) = guard.report.findings
    print(json.dumps([finding.kind, finding.holder, finding.status, finding.growth_bytes, heap]))
"""


@pytest.mark.slow
def test_the_gradient_registry_is_named_and_weakened():
    kind, holder, status, rate, heap = result_of(
        write_program(REPEATED_FITS), "safe", preload=KERAS
    )
    assert (kind, status) == ("fit-leftover", "fixed")
    assert "_gradient_registry" in holder
    assert rate == pytest.approx(heap[3] - heap[2], rel=0.25)
    assert heap[-1] - heap[-2] < rate / 10


MIRRORED = """
    import json
    import numpy as np, tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    import keras
    from memguard.keras import MemGuard

    guard, kept, x = MemGuard(fix="aggressive"), [], np.ones((16, 8), "float32")

    def keep(epoch, logs):
        kept.append(np.ones(2**23, "uint8"))  # the strategy itself keeps 1 MiB an epoch

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
        model.compile("sgd", "mse")
        keeper = keras.callbacks.LambdaCallback(on_epoch_end=keep)
        model.fit(x, x, epochs=9, callbacks=[guard, keeper], verbose=0)
    finding = guard.report.findings[0]
    parameters = guard.report.breakdown["cpu"].parameters
    print(json.dumps([finding.holder, finding.fixes[0].applied, parameters]))
"""


@pytest.mark.slow
def test_mirrored_strategy_counts_each_replica():
    holder, is_spilled, parameters = result_of(write_program(MIRRORED), preload=KERAS)
    assert (holder, is_spilled, parameters) == ("kept", True, 2 * 4 * (8 * 8 + 8))


def test_a_tape_that_records_every_step_is_named():
    program = write_program("""
    import json
    import memguard, tensorflow as tf

    weight, tape = tf.Variable(tf.ones(2**16)), tf.GradientTape(persistent=True)
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(8)):
            for _ in range(4):
                with tape:
                    loss = tf.reduce_sum(tf.tanh(tf.exp(weight)))
                tape.gradient(loss, weight)
    print(json.dumps([[f.holder, f.location.rpartition(":")[2]] for f in guard.report.findings]))
    """)
    assert result_of(program, preload=KERAS) == [["tape", "9"]]
