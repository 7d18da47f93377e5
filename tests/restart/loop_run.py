"""A plain loop that adds a group of parameters, with a scheduler that it may leave unlisted."""

import json

import memguard
from tests.lightning.tiny import digest, loader, torch
from tests.restart.native import JOB, leak

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(net[2].parameters() if JOB.get("thaws") else net.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
data, state = loader(JOB.get("batches", 10), shuffle=True), [scheduler] * JOB.get("state", 1)
with memguard.watch(net, optimizer, state=state, on_limit="restart") as guard:
    for epoch in guard.epochs(range(11)):
        if epoch == 2 and JOB.get("thaws"):
            optimizer.add_param_group({"params": net[0].parameters(), "initial_lr": 1e-3})
        for x, y in data:
            leak()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
            guard.step()
        scheduler.step()
print(json.dumps([digest(net.parameters()), guard.report.outcome, len(guard.report.findings)]))
