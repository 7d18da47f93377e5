"""The same training in Lightning and in Keras, under one tool or none."""

import contextlib
import statistics
import time
import timeit
import tracemalloc
from itertools import pairwise

import numpy as np
from stopwatch import Stopwatch

WIDTH = 256
LEAKED_PER_EPOCH = 4 * 2**20


def train(framework, tool, rows, epochs, steps):
    """``tool`` is bare, memguard, memguard+leak, device-stats, memray or tracemalloc."""
    stopwatch, marks, kept = Stopwatch(), [], []

    def epoch_begins():
        marks.append((time.perf_counter(), stopwatch.inside))
        if tool == "memguard+leak":
            kept.append(np.ones(LEAKED_PER_EPOCH, "uint8"))

    fit, guard_class = FRAMEWORKS[framework](rows, epochs, steps, epoch_begins)
    callbacks = [stopwatch.attach(guard_class())] if tool.startswith("memguard") else []
    with _tracing(tool):
        started = time.perf_counter()
        fit(callbacks, device_stats=tool == "device-stats")
        ended = time.perf_counter()
    result = {
        "epoch": statistics.median(b[0] - a[0] for a, b in pairwise(marks)),
        "share": stopwatch.inside / (ended - started),
    }
    if callbacks:
        findings = callbacks[0].report.findings
        assert len(findings) == (tool == "memguard+leak"), callbacks[0].report
        confirmed, inside_by_then = marks[min(len(marks) - 1, callbacks[0].config.patience + 2)]
        result["later_share"] = (stopwatch.inside - inside_by_then) / (ended - confirmed)
    return result


def idle_hooks(framework):
    """Seconds for the slower batch hook, called in the middle of a real epoch with nothing due."""
    timings = []
    fit, guard_class = FRAMEWORKS[framework](8, 1, 100, lambda: None)

    class Repeats(guard_class):
        def on_train_batch_end(self, *args, **kwargs):
            start = getattr(self, "on_train_batch_start", None)
            hooks = [(super().on_train_batch_end, args)]
            hooks += [(start, (*args[:2], *args[3:]))] if start else []
            hooks += [] if start else [(self.on_train_batch_begin, args[:1])]
            timings.append(
                max(timeit.timeit(lambda h=h, a=a: h(*a), number=500) / 500 for h, a in hooks)
            )

    fit([Repeats()], device_stats=False)
    return statistics.median(timings)


@contextlib.contextmanager
def _tracing(tool):
    if tool == "memray":
        import memray

        with memray.Tracker("capture.bin"):
            yield
    else:
        if tool == "tracemalloc":
            tracemalloc.start()
        yield


def _lightning(rows, epochs, steps, epoch_begins):
    import lightning.pytorch as L
    import torch

    from memguard.lightning import MemGuard

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            block = (torch.nn.Linear, (WIDTH, WIDTH)), (torch.nn.ReLU, ())
            self.net = torch.nn.Sequential(*(cls(*size) for cls, size in block * 4))

        def on_train_epoch_start(self):
            epoch_begins()

        def training_step(self, batch, index):
            return torch.nn.functional.mse_loss(self.net(batch), batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    def loader(batches):
        return torch.utils.data.DataLoader([torch.randn(rows, WIDTH)] * batches, None)

    def fit(callbacks, device_stats):
        monitor = [L.callbacks.DeviceStatsMonitor(cpu_stats=True)] if device_stats else []
        L.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[*callbacks, *monitor],
            logger=L.loggers.CSVLogger("."),
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(Model(), loader(steps), loader(4))

    return fit, MemGuard


def _keras(rows, epochs, steps, epoch_begins):
    import keras
    import tensorflow as tf

    from memguard.keras import MemGuard

    def fit(callbacks, device_stats):
        dense = [keras.layers.Dense(WIDTH, "relu") for _ in range(4)]
        model = keras.Sequential([keras.Input((WIDTH,)), *dense])
        model.compile(keras.optimizers.SGD(0.001), "mse")
        batch = tf.random.normal((rows, WIDTH))
        data = tf.data.Dataset.from_tensors((batch, batch))
        clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: epoch_begins())
        model.fit(
            data.repeat(steps),
            validation_data=data.repeat(4),
            epochs=epochs,
            callbacks=[*callbacks, clock],
            shuffle=False,
            verbose=0,
        )

    return fit, MemGuard


FRAMEWORKS = {"lightning": _lightning, "keras": _keras}
