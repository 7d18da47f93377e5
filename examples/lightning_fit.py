"""One callback in a Lightning Trainer finds validation outputs that are never cleared."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from memguard.lightning import MemGuard


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1024, 16), nn.ReLU(), nn.Linear(16, 1024))
        self.val_outputs = []

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch)

    def validation_step(self, batch):
        self.val_outputs.append(self.net(batch))  # the leak

    def on_validation_epoch_end(self):
        self.log("spread", torch.cat(self.val_outputs).std())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader():
    return DataLoader(torch.randn(512, 1024), batch_size=128)


if __name__ == "__main__":
    guard = MemGuard()
    L.Trainer(max_epochs=8, callbacks=[guard]).fit(Autoencoder(), loader(), loader())

    for finding in guard.report.findings:
        print(f"{finding.holder} holds {finding.retained_bytes:,} bytes; see {finding.location}")
