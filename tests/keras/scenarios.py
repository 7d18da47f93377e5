"""Real, tiny Keras fits. Run as a program, because a process has only one backend.

Each scenario returns plain data, and the program prints them all as one line of JSON.
"""

import copy
import csv
import gc
import hashlib
import importlib
import json
import pickle
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import numpy as np

import memguard
from memguard.guard import budget
from memguard.keras import MemGuard
from tests.findings import line_of
from tests.limits import limit_above_now

keras = importlib.import_module(sys.argv[1])
X = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def build(**options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(16), layers.Dropout(0.1), layers.Dense(1)]
    )
    model.compile("adam", "mse", **options)
    return model


def fit(model, *callbacks, epochs=8, **options):
    options = {"validation_data": (X[:32], X[:32, :1]), "verbose": 0, "shuffle": False} | options
    return model.fit(X, X[:, :1], 16, epochs=epochs, callbacks=list(callbacks), **options)


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def described(guard):
    return [
        {
            "what": [finding.kind, finding.holder, finding.phase],
            "status": finding.status,
            "line": finding.location and line_of(finding),
            "rate": finding.growth_bytes,
        }
        for finding in guard.report.findings
    ]


class Keeper(keras.callbacks.Callback):
    """Leaks 2 MiB in each validation pass."""

    def __init__(self):
        super().__init__()
        self.kept = []

    def on_test_batch_begin(self, batch, logs=None):
        self.kept.append(np.full(2**18, len(self.kept), "float32"))


@scenario
def healthy():
    guard, model = MemGuard(), build()
    fit(model, guard, keras.callbacks.ModelCheckpoint("w.weights.h5", save_weights_only=True))
    fit(bare := build())
    reference, same = weakref.ref(model), digest(model.get_weights()) == digest(bare.get_weights())
    del model
    gc.collect()
    report = guard.report
    return {
        "said": len(report.findings + report.notes),
        "same": same,
        "collected": reference() is None,
        "parameters": report.breakdown["cpu"].parameters,
        "optimizer_state": report.breakdown["cpu"].optimizer_state,
        "copies": [
            type(c).__name__ for c in (copy.deepcopy(guard), pickle.loads(pickle.dumps(guard)))
        ],
    }


@scenario
def validation():
    fit(build(), guard := MemGuard(), Keeper())
    return described(guard)


@scenario
def grouped_steps():
    fit(build(steps_per_execution=3), guard := MemGuard(), Keeper())
    return described(guard)


@scenario
def cleaned_up_by_a_later_callback():
    keeper = Keeper()
    cleaner = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: keeper.kept.clear())
    fit(build(), guard := MemGuard(), keeper, cleaner)
    return described(guard)


@scenario
def evaluations():
    guard, keeper, model = MemGuard(), Keeper(), build()
    for _ in range(7):
        model.evaluate(X, X[:, :1], 32, callbacks=[guard, keeper], verbose=0)
    return described(guard)


@scenario
def predictions():
    guard, model, kept = MemGuard(), build(), []

    def keep(batch, logs):
        kept.append(np.ones(2**18, "float32"))

    keeper = keras.callbacks.LambdaCallback(on_predict_batch_begin=keep)
    for _ in range(7):
        model.predict(X, 32, callbacks=[guard, keeper], verbose=0)
    return described(guard)


@scenario
def spilled():
    fit(build(), guard := MemGuard(fix="safe"), keeper := Keeper(), epochs=10)
    return {"findings": described(guard), "values": [float(a.mean()) for a in keeper.kept]}


@scenario
def dropped_from_a_tracked_list():
    model = build()
    model.outputs_seen = []

    def keep(epoch, logs):
        model.outputs_seen.append(np.ones(2**18, "float32"))

    guard = MemGuard(drop="*outputs_seen")
    fit(model, guard, keras.callbacks.LambdaCallback(on_epoch_end=keep), epochs=10)
    model.save_weights("after.weights.h5" if sys.argv[1] == "keras" else "after")
    return {"findings": described(guard), "left": len(model.outputs_seen)}


@scenario
def stopped():
    history = fit(build(), guard := MemGuard(on_leak="stop"), Keeper(), epochs=50)
    return {"epochs": len(history.epoch), "outcome": guard.report.outcome}


@scenario
def out_of_room_in_validation():
    def hoard(batch, logs):
        kept.append(np.ones(40 * 2**20, "uint8"))

    limit, kept, model = limit_above_now(400 * 2**20), [], build()
    guard = MemGuard(on_limit="stop", memory_limit=limit, log_dir="out")
    fit(model, guard, keras.callbacks.LambdaCallback(on_test_batch_begin=hoard), epochs=20)
    (path,) = Path("out").rglob("*.keras")
    return {
        "has_room": guard.report.samples[-1].memory["cpu"].limit.headroom > 0,
        "same": digest(keras.models.load_model(path).get_weights()) == digest(model.get_weights()),
    }


@scenario
def raised():
    model, guard = build(), MemGuard(on_leak="raise")
    try:
        fit(model, guard, Keeper(), epochs=50)
    except memguard.LeakError as error:
        return {"holders": [f.holder for f in error.findings], "next": len(fit(model, guard).epoch)}
    return None


@scenario
def metrics():
    def rows(*guard):
        history = fit(build(), *guard, keras.callbacks.CSVLogger("log.csv"), epochs=3)
        with open("log.csv") as file:
            return list(csv.DictReader(file)), history.history

    (guarded, history), (bare, _) = rows(MemGuard(metrics=True)), rows()
    theirs = [{name: row[name] for name in bare[0]} for row in guarded]
    return {
        "unchanged": theirs == bare,
        "columns": sorted(set(guarded[0]) - set(bare[0])),
        "history": len(history["memguard/leaks"]),
    }


@scenario
def asynchronous_dispatch():
    def is_on(*callbacks):
        return getattr(keras.callbacks.CallbackList(list(callbacks)), "_async_train", None)

    return [is_on(keras.callbacks.History()), is_on(MemGuard())]


def attempt(function):
    budget.OF_THIS_PROCESS.reset()  # each stands for a process of its own
    try:
        return {"result": function()}
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    warnings.simplefilter("ignore", memguard.LeakWarning)
    print(json.dumps({name: attempt(function) for name, function in SCENARIOS.items()}))
