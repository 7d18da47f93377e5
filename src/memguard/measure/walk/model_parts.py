"""Which part of the model holds its parameters. Asked only of a model that has grown."""

from __future__ import annotations

from collections import Counter, defaultdict

from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.live import LiveState
from memguard.records.observations import Holding
from memguard.records.paths import ANY_ITEM, Route

_DEEPEST = 6


def model_parts(model: object, live: LiveState, catalogue: Catalogue) -> dict[Route, Holding]:
    """``entries`` counts a module's own submodules and parameters."""
    sizes: dict[Route, Counter[str]] = defaultdict(Counter)
    tensors, entries, names = Counter[Route](), Counter[Route](), dict[Route, str]()
    pending: list[tuple[Route, object]] = [(("model",), model)]
    seen = {id(model), *live.buffers}
    for route, module in pending:
        layout = catalogue.of(module)
        names.setdefault(route, layout.name)
        for step, member in layout.members(module) if layout.members else ():
            if id(member) in seen or not (id(member) in live.modules or id(member) in live.tensors):
                continue
            seen.add(id(member))
            entries[route] += 1
            if array := catalogue.of(member).reader.array:
                for above in (route[:depth] for depth in range(1, len(route) + 1)):
                    tensors[above] += 1
                    for _, device, size in array.blocks(member):
                        sizes[above][device] += size
            else:
                below = (*route, ANY_ITEM if step.startswith("[") else step)
                pending.append((below[:_DEEPEST], member))
    return {
        route: Holding(
            route,
            size.total(),
            size.most_common(1)[0][0],
            names[route],
            entries=entries[route],
            tensors=tensors[route],
            live=True,
        )
        for route, size in sizes.items()
    }
