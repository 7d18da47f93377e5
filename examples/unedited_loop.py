"""A script that knows nothing of memguard. Run it as: memguard run examples/unedited_loop.py"""

import torch
from torch.utils.data import DataLoader

net = torch.nn.Linear(256, 1024)
optimizer = torch.optim.Adam(net.parameters())
train, held_out = DataLoader(torch.randn(640, 256), 64), DataLoader(torch.randn(320, 256), 64)
predictions = []

for _epoch in range(6):
    net.train()
    for x in train:
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    net.eval()
    with torch.no_grad():
        for x in held_out:
            predictions.append(net(x))  # the leak
