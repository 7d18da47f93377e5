"""``memguard.watch`` guards a hand-written loop, and finds losses kept with their graphs."""

import torch
from torch import nn

import memguard

model = nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256))
optimizer = torch.optim.Adam(model.parameters())
training, validation = torch.randn(4, 128, 256), torch.randn(512, 256)
val_losses = []

with memguard.watch(model, optimizer) as guard:
    for epoch in guard.epochs(range(8)):
        for batch in training:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            guard.step()

        with guard.phase("validation"):
            loss = nn.functional.mse_loss(model(validation), validation)
            val_losses.append(loss)  # the leak: it needs .item(), or torch.no_grad() around it
        print(f"epoch {epoch}: validation loss {loss.item():.3f}")

print(guard.report)
