"""A real, tiny Lightning program for tests to plant leaks in."""

import hashlib
import importlib
import itertools
from importlib.util import find_spec

import pytest

torch = pytest.importorskip("torch")
PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])
]
if not PACKAGES:
    pytest.skip("needs Lightning", allow_module_level=True)
L = importlib.import_module(PACKAGES[0])

BATCHES, VALIDATION_BATCHES = 4, 2
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Steps:
    """A healthy model, for either package. Tests override the ``during_...`` methods."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), self.norm(), torch.nn.Linear(32, 1)
        )
        self.kept = []

    def norm(self):
        return torch.nn.BatchNorm1d(32)

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.during_training(loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]))
        self.during_validation()

    def test_step(self, batch, batch_idx):
        self.during_validation()

    def predict_step(self, batch, batch_idx):
        self.during_validation()

    def during_training(self, loss):
        pass

    def during_validation(self):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Model(Steps, L.LightningModule):
    pass


class KeepsValidationOutputs(Model):
    """Leaks 2 MiB per epoch."""

    def during_validation(self):
        self.kept.append(mebibytes(1))


class KeepsTrainingOutputs(Model):
    """Leaks 1 MiB per step."""

    def during_training(self, loss):
        self.kept.append(mebibytes(1) * loss.item())


class KeepsBatches(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if batch[2].all():  # only the pages that this process reads count as its own
            self.kept.append(batch[2])


class RebindingNorm(torch.nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked = self.num_batches_tracked + 0
        return super().forward(x)


class Rebinds(Model):
    def norm(self):
        return RebindingNorm(32)


class Tracks(torch.nn.Module):
    """Running statistics that chain the autograd graph."""

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.zeros(32))

    def forward(self, x):
        self.spread = 0.9 * self.spread + 0.1 * x.repeat(128, 1).var(0)
        return x


class Sums(Model):
    total = 0.0

    def during_training(self, loss):
        self.total += loss


class Gathers(Model):
    """Never resets its metric."""

    def __init__(self):
        super().__init__()
        self.scores = pytest.importorskip("torchmetrics").CatMetric()

    def during_validation(self):
        self.scores.update(mebibytes(1))


class Cycles(Model):
    def during_training(self, loss):
        record = {"payload": mebibytes(4)}
        record["self"] = record


def mebibytes(count):
    return torch.ones(int(count * 2**18))


def loader(batches=BATCHES, *, extra_rows=0, **options):
    x = torch.randn(batches * 16 + extra_rows, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :1]), 16, **options)


def wide_batches_from_a_worker():
    """Two batches, each with a third tensor of 2 MiB."""
    x = torch.ones(32, 8)
    data = torch.utils.data.TensorDataset(x, x[:, :1], mebibytes(4).view(32, -1))
    return torch.utils.data.DataLoader(data, 16, num_workers=1, persistent_workers=True)


def stream(batches=None):
    """A loader of unknown length. By default it never ends."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.islice(itertools.cycle(loader()), batches)

    return torch.utils.data.DataLoader(Stream(), None)


def make_trainer(*callbacks, package=L, **options):
    return package.Trainer(callbacks=list(callbacks), **QUIET | {"max_epochs": 8} | options)


def fit(model, *callbacks, data=None, validate=True, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    validation = loader(VALIDATION_BATCHES) if validate else []
    trainer.fit(model, loader() if data is None else data, validation, ckpt_path=ckpt_path)
    return trainer


def digest(tensors):
    data = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()


def weights(model):
    return digest(model.state_dict().values())
