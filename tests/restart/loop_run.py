"""A plain loop with a scheduler. It can be killed in the middle of its second save."""

import json
import os
import signal
from pathlib import Path

import memguard
from tests.lightning.tiny import digest, loader, torch
from tests.restart.native import JOB, leak


def save():
    if os.environ.get("KILLED_IN_SAVE") and Path("run/restart.json").exists():
        os.kill(os.getpid(), signal.SIGKILL)


torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
data, state = loader(JOB.get("batches", 10), shuffle=True), [scheduler] * JOB.get("state", 1)
with memguard.watch(net, optimizer, state=state, save=save, on_limit="restart") as guard:
    for _ in guard.epochs(range(11)):
        for x, y in data:
            leak()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
            guard.step()
        scheduler.step()
print(json.dumps([digest(net.parameters()), guard.report.outcome, len(guard.report.findings)]))
