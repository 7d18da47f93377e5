"""A test that keeps a fixed leak fixed: ``pytest examples/test_no_leak.py``.

With ``on_leak="raise"`` a confirmed leak fails the test, and the error is the diagnosis.
"""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import memguard
from memguard.lightning import MemGuard


class OldAutoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1024, 16), nn.ReLU(), nn.Linear(16, 1024))
        self.val_outputs = []

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch)

    def validation_step(self, batch):
        self.val_outputs.append(self.net(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class FixedAutoencoder(OldAutoencoder):
    def on_validation_epoch_end(self):
        self.val_outputs.clear()


def train(model):
    guard = MemGuard(on_leak="raise", log_dir=None)
    # Too few epochs would pass any model: a leak takes one of warm-up and five of growth to show.
    trainer = L.Trainer(max_epochs=8, callbacks=[guard], logger=False, enable_checkpointing=False)
    loader = DataLoader(torch.randn(512, 1024), batch_size=128)
    trainer.fit(model, loader, loader)
    return guard.report


def test_the_old_model_is_caught():
    with pytest.raises(memguard.LeakError, match=r"model\.val_outputs grows"):
        train(OldAutoencoder())


def test_the_fixed_model_does_not_leak():
    """Each test has a history of its own, so the leak above does not count against this one."""
    report = train(FixedAutoencoder())
    assert report.findings == []
    assert report.notes == []
