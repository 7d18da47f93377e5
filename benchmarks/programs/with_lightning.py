"""Programs for Lightning, with its default logging and checkpoints unless they say otherwise."""

import random
from collections import deque
from itertools import pairwise

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def _fit(module, callbacks, epochs, *loaders, **options):
    options = {"logger": L.loggers.CSVLogger(".")} | options
    L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=callbacks,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(module, *loaders)


def _perceptron(*widths):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _repeated(batch, times):
    return DataLoader([batch] * times, batch_size=None)


class Autoencoder(L.LightningModule):
    def __init__(self, *widths):
        super().__init__()
        self.net = _perceptron(*widths)

    def training_step(self, batch, index):
        return functional.mse_loss(self.net(batch), batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


class Hoarder(L.Callback):
    def __init__(self):
        self.kept = []

    def on_train_epoch_start(self, trainer, module):
        self.kept.append(np.ones(4 * 2**20, "uint8"))


class Idle(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        pass

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        pass


OTHER_CALLBACKS = {"DeviceStatsMonitor": L.callbacks.DeviceStatsMonitor, "empty hooks": Idle}


def dense(callbacks, epochs):
    batch = torch.randn(128, 256)
    loaders = _repeated(batch, 400), _repeated(batch, 4)
    _fit(Autoencoder(*[256] * 5), callbacks, epochs, *loaders, enable_checkpointing=False)


def leaking(callbacks, epochs):
    dense([*callbacks, Hoarder()], epochs)


def trial(callbacks, epochs):
    """One of a search, which leaves its model to the collector."""
    batch = torch.randn(16, 64)
    loaders = _repeated(batch, 50), _repeated(batch, 2)
    options = {"logger": False, "enable_checkpointing": False}
    _fit(Autoencoder(64, 1024, 64), callbacks, epochs, *loaders, **options)


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = _perceptron(64, 256, 512, 784)
        self.critic = _perceptron(784, 512, 256, 1)

    def training_step(self, batch, index):
        (real,) = batch
        self.generated = self.generator(torch.randn(len(real), 64))
        losses = {
            "generator": lambda: self._loss(self.generated, 1),
            "critic": lambda: self._loss(real, 1) + self._loss(self.generated.detach(), 0),
        }
        for optimizer, (name, loss_of) in zip(self.optimizers(), losses.items(), strict=True):
            with self.toggled_optimizer(optimizer):
                self.manual_backward(loss := loss_of())
                optimizer.step()
                optimizer.zero_grad()
            self.log(name, loss)

    def _loss(self, images, label):
        logits = self.critic(images)
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 2e-4) for net in (self.generator, self.critic)]


def gan(callbacks, epochs):
    images = TensorDataset(torch.rand(6400, 784))
    _fit(GAN(), callbacks, epochs, DataLoader(images, 64, shuffle=True))


class Replay(IterableDataset):
    def __init__(self, memory):
        self.memory = memory

    def __iter__(self):
        return iter(random.choices(self.memory, k=6400))


class DQN(L.LightningModule):
    """Its replay buffer fills for half of the run."""

    def __init__(self):
        super().__init__()
        self.net, self.target = _perceptron(128, 256, 256, 4), _perceptron(128, 256, 256, 4)
        self.memory = deque(maxlen=10_000)
        self.state = np.zeros(128, "float32")
        for _ in range(200):
            self._play()

    def _play(self):
        with torch.no_grad():
            action = int(self.net(torch.from_numpy(self.state)).argmax())
        after = (0.9 * self.state + np.random.normal(action, 1, 128)).astype("float32")
        self.memory.append((self.state, action, np.float32(-abs(after.mean())), after))
        self.state = after

    def training_step(self, batch, index):
        for _ in range(4):
            self._play()
        states, actions, rewards, afters = batch
        with torch.no_grad():
            wanted = rewards + 0.9 * self.target(afters).amax(1)
        if self.global_step % 10 == 0:
            self.target.load_state_dict(self.net.state_dict())
        loss = functional.mse_loss(self.net(states).gather(1, actions[:, None])[:, 0], wanted)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters())


def dqn(callbacks, epochs):
    agent = DQN()
    _fit(agent, callbacks, epochs, DataLoader(Replay(agent.memory), 32))


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.net = nn.Sequential(nn.Embedding(2000, 128), encoder, nn.Linear(128, 2000))

    def training_step(self, tokens, index):
        loss = functional.cross_entropy(self.net(tokens[:, :-1]).mT, tokens[:, 1:])
        self.log("train" if self.training else "validation", loss)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def transformer(callbacks, epochs):
    texts = torch.randint(2000, (400, 33))
    loaders = DataLoader(texts, 8, shuffle=True), DataLoader(texts[:44], 8)
    _fit(LanguageModel(), callbacks, epochs, *loaders)


class Plotter(Autoencoder):
    def validation_step(self, batch, index):
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(1, 2, figsize=(10, 4))
        for each, values in zip(axes, (batch, self.net(batch)), strict=True):
            each.plot(values[:4].T)
        self.logger.experiment.add_figure("reconstruction", figure, self.global_step)


def figures(callbacks, epochs):
    batch = torch.randn(128, 256)
    loaders = _repeated(batch, 220), _repeated(batch, 1)
    _fit(Plotter(*[256] * 5), callbacks, epochs, *loaders, logger=L.loggers.TensorBoardLogger("."))
