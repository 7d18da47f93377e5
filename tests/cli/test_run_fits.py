"""``memguard run`` on real, unedited training scripts."""

import os

import pytest

from memguard.reporting.log.reader import load_report, read_run
from memguard.reporting.verdict import of_fits
from tests.cli.launch import memguard_run, write_script

LIGHTNING = """
import os, sys
import torch
import {package} as L

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.kept = []

    def training_step(self, batch, index):
        self.kept.append(torch.ones(2**18))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

def fit(model, **options):
    trainer = L.Trainer(
        accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, **options,
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 4)))
    return sum(type(callback).__name__ == "MemGuard" for callback in trainer.callbacks)
"""

KERAS = """
import sys
import numpy as np
import {package} as keras

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x, y = np.ones((4, 4)), np.ones((4, 1))
kept = []
leak = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kept.append(np.ones(2**18)))

model.fit(x, y, 4, 9, 0, leak)
model.fit(x, y, verbose=0)
prebuilt = keras.callbacks.CallbackList([], model=model)
model.fit(x, y, epochs=2, verbose=0, callbacks=prebuilt)

from memguard.keras import MemGuard
model.fit(x, y, epochs=3, verbose=0, callbacks=[MemGuard()])
print(prebuilt.callbacks, "lightning" in sys.modules)
"""


def run_script(folder, source, *options, **variables):
    write_script(folder, source)
    done = memguard_run(folder, *options, "train.py", **variables)
    assert "unguarded" not in done.stderr
    assert "cannot guard" not in done.stderr
    assert "MemGuardWarning" not in done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_each_trainer_gets_one_callback(tmp_path, package):
    main = """
mine = []
print(fit(Model(), max_epochs=9, callbacks=mine), any("MemGuard" in str(type(c)) for c in mine))

from memguard.lightning import MemGuard
print(fit(Model(), max_epochs=1, callbacks=[MemGuard()]))

class SelfGuarded(Model):
    def configure_callbacks(self):
        return [MemGuard()]

print(fit(SelfGuarded(), max_epochs=2))
print({"keras", "tensorflow", "jax"} & set(sys.modules))
"""
    done = run_script(tmp_path, LIGHTNING.format(package=package) + main)
    assert done.stdout == "1 False\n1\n1\nset()\n", done.stderr
    summaries, _ = read_run(tmp_path / "memguard_logs")
    assert sorted(summary.epochs for summary in of_fits(summaries)) == [1, 2, 9]
    (leak,) = load_report(tmp_path / "memguard_logs").findings
    assert (leak.holder, leak.function) == ("model.kept", "training_step")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@pytest.mark.slow
def test_every_rank_is_guarded(tmp_path, strategy):
    main = f"""
if __name__ == "__main__":
    fit(Model(), max_epochs=9, devices=2, strategy="{strategy}")
"""
    done = run_script(tmp_path, LIGHTNING.format(package="lightning") + main)
    assert done.returncode == 0, done.stderr
    (leak,) = load_report(tmp_path / "memguard_logs").findings
    assert (leak.holder, leak.ranks) == ("model.kept", (0, 1))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_script_is_diagnosed_from_its_log(tmp_path):
    main = """
class Doomed(Model):
    def on_train_epoch_end(self):
        if self.current_epoch == 10:
            os.kill(os.getpid(), 9)

fit(Doomed(), max_epochs=20)
"""
    done = run_script(tmp_path, LIGHTNING.format(package="lightning") + main)
    diagnosis = done.stderr.partition("memguard: the program was killed")[2]
    assert done.returncode == -9
    assert "model.kept grows 4.0 MiB per epoch" in diagnosis
    assert "train.py:13, in training_step" in diagnosis


@pytest.mark.slow
@pytest.mark.parametrize(("package", "backend"), [("keras", "jax"), ("tf_keras", "tensorflow")])
def test_each_keras_fit_gets_one_callback(tmp_path, package, backend):
    done = run_script(tmp_path, KERAS.format(package=package), KERAS_BACKEND=backend)
    assert done.stdout == "[] False\n", done.stderr
    summaries, _ = read_run(tmp_path / "memguard_logs")
    assert sorted(summary.epochs for summary in of_fits(summaries)) == [1, 2, 3, 9]
    (leak,) = load_report(tmp_path / "memguard_logs").findings
    assert leak.holder.endswith("kept")
