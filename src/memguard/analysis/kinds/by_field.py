"""Advice for a container of records. They are wanted, so it changes a field and clears nothing."""

from __future__ import annotations

from memguard.records import HOST, paths
from memguard.records.observations import Holding, Usage


def claim(holding: Holding, usage: Usage) -> str | None:
    """``results[*]['logits'] holds 99% of this``."""
    if not usage.fields.large:
        return None
    share = min(usage.fields.share, 0.99)
    return f"{_path(holding, *usage.fields.large)} holds {share:.0%} of this"


def for_graphs(holding: Holding, usage: Usage) -> str | None:
    """Any one field that is left keeps the whole graph, so all of them are named."""
    names = [_path(holding, step) for step in usage.fields.with_graphs]
    if not names:
        return None
    carry = "carries" if len(names) == 1 else "each carry"
    return (
        f"{' and '.join(names)} {carry} the graph: "
        "store value.detach() there, or value.item() for a number"
    )


def for_data(holding: Holding, usage: Usage) -> str | None:
    if (large := claim(holding, usage)) is None:
        return None
    # A copy of a tensor that has a graph keeps the original alive.
    detach = ".detach()" * (usage.fields.large[0] in usage.fields.with_graphs)
    if holding.device != HOST:
        moved = f"value{detach}.cpu()"
        if usage.has_only_arrays or any(cls.startswith("tensorflow.") for cls in usage.classes):
            moved = "np.asarray(value)"
        return f"{large}, on {holding.device}: store {moved} there"
    if holding.views:
        copy, noun = ("copy", "array") if usage.has_only_arrays else ("clone", "tensor")
        return (
            f"{large}, as a view that keeps a whole {noun} alive: "
            f"store value{detach}.{copy}() there"
        )
    return f"{large}: leave it out of each entry, or store only what you need from it"


def _path(holding: Holding, *steps: str) -> str:
    return paths.plain((*holding.route, paths.ANY_ITEM, *steps))
