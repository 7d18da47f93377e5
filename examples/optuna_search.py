"""In an Optuna search no single fit leaks, but every trial's model is kept.

memguard compares the fits that start from one place in the program, so it sees that too.
"""

import logging

import lightning as L
import optuna
import torch
from torch import nn
from torch.utils.data import DataLoader

from memguard.lightning import MemGuard


class Autoencoder(L.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate
        self.net = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def objective(trial):
    model = Autoencoder(trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True))
    trainer = L.Trainer(
        max_epochs=2,
        callbacks=[guard],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    models[trial.number] = model  # the leak: only the best one is wanted in the end
    return trainer.callback_metrics["loss"].item()


logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

loader = DataLoader(torch.randn(256, 512), batch_size=64)
guard = MemGuard()
models = {}

study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=8)

print(f"best learning rate: {models[study.best_trial.number].learning_rate:.4f}")
print(guard.report)
