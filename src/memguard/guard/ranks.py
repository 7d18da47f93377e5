"""The ranks of a torch process group, for runs that have no Trainer to ask."""

from __future__ import annotations

import sys


def torch_ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def on_any_rank(flag: bool) -> bool:
    """A collective: every rank must call it at the same point."""
    torch = sys.modules["torch"]
    on_host = "gloo" in str(torch.distributed.get_backend())
    votes = torch.tensor([int(flag)], device="cpu" if on_host else torch.cuda.current_device())
    torch.distributed.all_reduce(votes)
    return bool(votes.item())
