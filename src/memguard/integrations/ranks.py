"""The ranks of a torch process group, for runs that have no Trainer to ask."""

from __future__ import annotations

import sys
from typing import Any

from memguard.interpreter.introspect import is_a


def torch_ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def on_any_rank(flag: bool, model: object) -> bool:
    """A collective: every rank must call it at the same point."""
    torch = sys.modules["torch"]
    votes = torch.tensor([int(flag)], device=voting_device(torch, model))
    torch.distributed.all_reduce(votes)
    return bool(votes.item())


def from_first_rank(own: Any, model: object) -> Any:
    """A collective too, unless there is just one rank."""
    if torch_ranks()[1] == 1:
        return own
    torch, box = sys.modules["torch"], [own]
    torch.distributed.broadcast_object_list(box, device=torch.device(voting_device(torch, model)))
    return box[0]


def voting_device(torch: Any, model: Any) -> Any:
    """The host if the group serves it, and otherwise the accelerator that this rank trains on.

    The backend's name does not tell: it may be ``undefined``. Nor does the current device, which
    is the first on every rank until the program sets it.
    """
    served = [pair.partition(":")[0] for pair in torch.distributed.get_backend_config().split(",")]
    if "cpu" in served:
        return "cpu"
    bound = getattr(torch.distributed.group.WORLD, "bound_device_id", None)
    parameters = model.parameters() if is_a(model, torch.nn.Module) else ()
    used = (parameter.device for parameter in parameters if parameter.device.type in served)
    return bound or next(used, served[0])
