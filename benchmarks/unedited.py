"""What following an unedited loop adds to a step in which nothing is due.

The hooks are timed around a loader that does nothing, since a real step's noise is larger.
"""

import timeit

import torch
from torch.utils.data import DataLoader

from memguard.cli.attach import guard_loops
from memguard.integrations import torch_hooks

STEPS, ROUNDS = 200, 300


def microseconds(step):
    """The fastest round, which has no reading and no other process in it."""
    return min(timeit.repeat(step, number=STEPS, repeat=ROUNDS)) / STEPS * 1e6


def main():
    guard_loops(torch)
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    batches = iter(DataLoader(torch.ones(8, 4)))
    next(batches)
    optimizer.step()

    def draw(_):
        return None

    def step(fetch, hooks):
        fetch(batches)
        for hook in hooks:
            hook(optimizer, (), {})

    heard, hooks = torch_hooks._heard_next(draw), [torch_hooks._after_step]
    added = microseconds(lambda: step(heard, hooks)) - microseconds(lambda: step(draw, ()))
    print(f"one batch and one optimizer step: {added:.2f} µs more")


if __name__ == "__main__":
    main()
