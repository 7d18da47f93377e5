"""Train a digit classifier that leaks, read the diagnosis, then train it again with a fix.

The model keeps its validation feature maps, as one would for an embedding plot, and nothing ever
clears the list. ``fix="safe"`` moves them to disk, so memory goes flat and no number changes.

Then another program runs out of memory with no leak. memguard says why, and its advice is followed.
"""

import gc
import hashlib
import logging
import re
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import memguard
from memguard.lightning import MemGuard

EPOCHS = 12
BAR_WIDTH = 24
MIB = 2**20


class DigitClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
        )
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
        self.val_features = []

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.head(self.features(images)), labels)

    def validation_step(self, batch):
        images, labels = batch
        features = self.features(images)
        self.val_features.append(features)  # the leak
        self.log("accuracy", (self.head(features).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@dataclass
class Run:
    report: memguard.Report
    accuracy: float
    weights: str
    kept: str

    def growth(self):
        """MiB in use as each epoch ends, above the first epoch."""
        in_use = {sample.epoch: sample.memory["cpu"].in_use for sample in self.report.samples}
        return [(in_use[epoch] - in_use[0]) / MIB for epoch in range(EPOCHS)]


def digit_loaders():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    training, validation = random_split(TensorDataset(images, torch.tensor(labels)), [0.7, 0.3])
    return DataLoader(training, 64, shuffle=True), DataLoader(validation, 64)


def digest(tensors):
    sha = hashlib.sha256()
    for tensor in tensors:
        sha.update(tensor.numpy().tobytes())
    return sha.hexdigest()[:12]


def train(guard):
    torch.manual_seed(0)
    model = DigitClassifier()
    trainer = L.Trainer(
        callbacks=[guard],
        max_epochs=EPOCHS,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, *digit_loaders())
    accuracy = trainer.callback_metrics["accuracy"].item()
    weights, kept = digest(model.state_dict().values()), digest(model.val_features)
    return Run(guard.report, accuracy, weights, kept)


def print_comparison(leaking, fixed):
    growths = leaking.growth(), fixed.growth()
    mib_per_mark = max(map(max, growths)) / BAR_WIDTH

    def row(label, *cells):
        print(f"{label:>11}   {cells[0]:{BAR_WIDTH + 9}}{cells[1]}".rstrip())

    row("epoch", "MemGuard()", 'MemGuard(fix="safe")')
    for epoch, sizes in enumerate(zip(*growths, strict=True), 1):
        row(epoch, *(f"{size:5.1f} {'#' * round(size / mib_per_mark)}" for size in sizes))
    print()
    row("accuracy", f"{leaking.accuracy:.2%}", f"{fixed.accuracy:.2%}")
    row("weights", leaking.weights, fixed.weights)
    row("kept values", leaking.kept, fixed.kept)


def run_long_batch(*arguments):
    """The finished process, and what memguard found if it ran out of memory."""
    script = Path(__file__).with_name("long_batch.py")
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-m", "memguard", "run", "--set", f"log_dir={logs}", script]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        return done, memguard.load_report(logs).death


def explain_a_death():
    done, death = run_long_batch()
    if death is None:
        sys.exit(f"It did not run out of memory:\n{done.stderr}")
    print(re.search(r"memguard: out of memory.*(\n  [a-z]+ .*)*", done.stderr)[0])

    length = re.search(r"\[\d+, (\d+)\] would fit", death.help[0])[1]
    print(f"\n5. The same, with documents truncated to {length} tokens as advised\n")
    done, _ = run_long_batch(length)
    if done.returncode:
        sys.exit(done.stderr)
    print(done.stdout, end="")


def main():
    logging.disable(logging.WARNING)  # Lightning's banner and tips
    warnings.filterwarnings("ignore", module="lightning")
    warnings.formatwarning = lambda message, *where: f"{message}\n"
    torch.set_num_threads(1)  # more only slow a model this small down
    sys.stdout.reconfigure(line_buffering=True)  # stay in order with memguard's standard error

    print(f"1. Training for {EPOCHS} epochs with MemGuard()\n")
    leaking = train(MemGuard(log_dir=None))
    gc.collect()  # or the first model's memory would be freed in the middle of the second run

    print('\n2. Training again with MemGuard(fix="safe")\n')
    fixed = train(MemGuard(fix="safe", log_dir=None))

    print("\n3. Memory in use after each epoch, in MiB above the first\n")
    print_comparison(leaking, fixed)
    if (leaking.weights, leaking.kept) != (fixed.weights, fixed.kept):
        sys.exit("\nThe two runs differ.")
    print("\nThe weights and every kept value are identical, by their SHA-256.")

    print("\n4. memguard run examples/long_batch.py, which dies with no leak\n")
    if sys.platform == "linux":
        explain_a_death()
    else:
        print("Left out, since only Linux lets a program limit its own memory in this way.")


if __name__ == "__main__":
    main()
