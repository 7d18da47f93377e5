"""A Lightning script with much state to lose: shuffling, dropout, schedulers and callbacks."""

import json
import random
import shutil
import time
from pathlib import Path

import numpy as np

import memguard.lightning
from tests.lightning.tiny import L, Model, digest, loader, stream, torch
from tests.restart.native import JOB, leak


class Stateful(Model):
    seen, rate = 0, 0.01

    def training_step(self, batch, batch_idx):
        if self.global_rank == self.trainer.world_size - 1:
            leak()
        self.seen += 1
        scale = random.random() + np.random.rand() + 1 / self.seen
        return super().training_step(batch, batch_idx) * scale

    def on_train_start(self):
        torch.rand(1)

    def on_train_epoch_start(self):
        if self.current_epoch == 2 and self.trainer.world_size == 1:
            next(self.parameters()).requires_grad_(False)
        torch.rand(1)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        stepwise = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}, stepwise]


class Noisy(torch.utils.data.TensorDataset):
    own = random.Random(3)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)[:2]
        return x + torch.rand(8) + self.own.random(), y


class Logger(L.loggers.CSVLogger):
    def finalize(self, status):
        assert status != "failed"
        super().finalize(status)


def main():
    L.seed_everything(0)
    generator = torch.Generator().manual_seed(5) if JOB.get("generator") else None
    data = loader(JOB.get("batches", 10), shuffle=True, generator=generator, **JOB.get("data", {}))
    if "noisy" in JOB:
        rows = Noisy(*data.dataset.tensors)
        data = torch.utils.data.DataLoader(rows, data.batch_size, shuffle=True, **JOB["noisy"])
    if JOB.get("stream"):
        data = stream(120)
    best = L.callbacks.ModelCheckpoint(f"best/{time.time_ns()}", monitor="val_loss", mode="max")
    callbacks = [best, L.callbacks.EarlyStopping("val_loss", min_delta=1e9, patience=8)]
    callbacks.append(L.callbacks.OnExceptionCheckpoint("crashed"))
    if JOB.get("finder"):
        callbacks.append(L.callbacks.LearningRateFinder(num_training_steps=12, attr_name="rate"))
    if JOB.get("guard"):
        callbacks.append(memguard.lightning.MemGuard(on_limit="restart"))
    options = {"accelerator": "cpu", "max_epochs": 30, "enable_progress_bar": False}
    options |= {"logger": Logger("logs", version="fixed"), **JOB.get("trainer", {})}
    if JOB.get("earlier"):
        first = L.Trainer(callbacks=callbacks[3:], **options | {"max_epochs": 1})
        first.fit(Model(), loader(), loader())
    model, trainer = Stateful(), L.Trainer(callbacks=callbacks, **options)
    trainer.fit(model, data, loader(2))
    if trainer.is_global_zero:
        weights, path = digest(model.state_dict().values()), Path(best.best_model_path)
        rows = Path(trainer.logger.log_dir, "metrics.csv").read_text()
        shutil.rmtree("logs")
        print(json.dumps([weights, trainer.global_step, path.name, path.exists(), rows]))


if __name__ == "__main__":
    main()
