"""Large programs and long runs."""

import sys
import time
from pathlib import Path

import psutil
from overhead import figures, timed_guard
from stopwatch import Stopwatch

import memguard


def large_program(modules, objects):
    """A healthy Lightning fit of convolution blocks, whose dataset is a list of tuples."""
    import lightning.pytorch as L
    import torch

    class Records(torch.utils.data.Dataset):
        def __init__(self):
            self.records = [(f"image-{number}.png", number) for number in range(objects // 3)]

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.full((4,), float(self.records[index][1]))

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(4, 4, 1, bias=False)
            self.norm = torch.nn.BatchNorm1d(4)
            self.act = torch.nn.ReLU()

        def forward(self, x):
            return self.act(self.norm(self.conv(x[..., None])))

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(Block() for _ in range(modules // 4))

        def training_step(self, batch, index):
            return sum(layer(batch).sum() for layer in self.layers)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    stopwatch = Stopwatch()
    guard = timed_guard(stopwatch, "memguard.lightning")()
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=10,
        callbacks=[guard],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with stopwatch.running():
        trainer.fit(Model(), torch.utils.data.DataLoader(Records(), 2))
    return figures(stopwatch, guard.report)


def large_keras_model(layers, objects):
    """The same for Keras. It runs eagerly, since tracing so many layers takes minutes."""
    import keras
    import numpy as np

    records = [(f"image-{number}.png", number) for number in range(objects // 3)]
    inputs = keras.Input((4,))
    outputs = keras.layers.Add()([keras.layers.Dense(4)(inputs) for _ in range(layers)])
    model, rows = keras.Model(inputs, outputs), np.ones((2, 4), "float32") * records[1][1]
    model.compile("adam", "mse", run_eagerly=True)
    stopwatch = Stopwatch()
    guard = timed_guard(stopwatch, "memguard.keras")()
    with stopwatch.running():
        model.fit(rows, rows, epochs=2, callbacks=[guard], verbose=0)
    return figures(stopwatch, guard.report)


def long_run(epochs):
    """Empty epochs, with the log on."""
    marks = []
    with memguard.watch(None, log_dir="logs") as guard:
        for epoch in guard.epochs(range(epochs + 1)):
            if epoch % (epochs // 10) == 0:
                marks.append((time.process_time(), _in_use()))
    return {
        "slowdown": (marks[-1][0] - marks[-2][0]) / (marks[1][0] - marks[0][0]),
        "memory": max(in_use for _, in_use in marks) - marks[0][1],
        "log": sum(path.stat().st_size for path in Path("logs").rglob("*.jsonl")),
    }


def _in_use():
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used + 56 * sys.getallocatedblocks()
