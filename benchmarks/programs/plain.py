"""Hand-written PyTorch loops."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


def classifier(epochs):
    """It knows nothing of memguard."""
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 11 * 11, 10)),
    )
    optimizer = torch.optim.Adam(net.parameters())
    data = TensorDataset(torch.rand(4000, 1, 28, 28), torch.randint(10, (4000,)))
    training, validation = DataLoader(data, 32, shuffle=True), DataLoader(data, 500)
    for _ in range(epochs):
        net.train()
        for images, labels in training:
            optimizer.zero_grad()
            functional.cross_entropy(net(images), labels).backward()
            optimizer.step()
        net.eval()
        with torch.no_grad():
            print(sum((net(images).argmax(1) == labels).sum() for images, labels in validation))


def inference(rounds):
    """With no fit at all."""
    net = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).eval()
    with torch.no_grad():
        print(sum(net(torch.rand(256 + 64 * (n % 9), 512)).sum().item() for n in range(rounds)))


def full_batch():
    """A model, its optimizer, and an epoch that is a single step of about 10 ms."""
    net = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer, data = torch.optim.Adam(net.parameters()), torch.randn(1024, 256)

    def epoch():
        optimizer.zero_grad()
        functional.mse_loss(net(data), data).backward()
        optimizer.step()

    return net, optimizer, epoch
