"""A deeper reversible network needs more memory for parameters, and no more for activations."""

import torch
from torch import nn

import memguard

WIDTH = 128


def couple(blocks, left, right):
    for block in blocks:
        left, right = right, left + block(right)
    return left, right


class Reversible(torch.autograd.Function):
    """Saves only the last pair, and works each earlier one out from it on the way back."""

    @staticmethod
    def forward(ctx, blocks, left, right):
        ctx.blocks = blocks
        outputs = couple(blocks, left, right)
        ctx.save_for_backward(*outputs)
        return outputs

    @staticmethod
    def backward(ctx, left_grad, right_grad):
        left, right = ctx.saved_tensors
        for block in reversed(ctx.blocks):
            block_input = left.detach().requires_grad_()
            with torch.enable_grad():
                change = block(block_input)
            change.backward(right_grad)
            left, right = right - change, left
            left_grad, right_grad = right_grad, left_grad + block_input.grad
        return None, left_grad, right_grad


class Network(nn.Module):
    def __init__(self, depth, reversible):
        super().__init__()
        self.reversible = reversible
        self.stem = nn.Linear(8, 2 * WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth)
        )

    def forward(self, x):
        run = Reversible.apply if self.reversible else couple
        left, right = run(self.blocks, *self.stem(x).chunk(2, dim=1))
        return (left + right).mean()


def profile(depth, reversible):
    model, batch = Network(depth, reversible), torch.randn(2048, 8)
    return memguard.profile_step(model, lambda: model(batch).backward())


if __name__ == "__main__":
    print("depth  parameters  saved, ordinary  saved, reversible  (MiB)")
    for depth in (4, 16, 64):
        ordinary, reversible = profile(depth, False), profile(depth, True)
        print(
            f"{depth:5}  {reversible.parameter_bytes / 2**20:10.1f}"
            f"  {ordinary.saved_bytes / 2**20:15.1f}  {reversible.saved_bytes / 2**20:17.1f}"
        )
    print(f"\nThe reversible network at depth {depth}:\n{reversible}")
