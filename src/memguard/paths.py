"""Holder paths: routes from a root to a variable, written as the user would type them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

# A root's name, then steps such as ".outputs", "[*]", "['loss']" or "[3]".
Route = tuple[str, ...]

ANY_ITEM = "[*]"
CLOSURE = ".<closure>."
DEFAULT = ".<default>."
LOCALS = ".<locals>."
UNNAMED = ""  # a step with no spelling, such as from a function cache to its results

_MOST_ALTERNATIVES = 4
_NAME = re.compile(r"(?:^|\.|\[')([^\W\d]\w*)(?:'\])?$")


def spell(routes: Sequence[Route]) -> str:
    """One expression for routes that share a cause: ``model.net[*].{mean,var}``."""
    if len({len(route) for route in routes}) == 1:
        return "".join(map(_either, zip(*routes, strict=True)))
    shared = [steps[0] for steps in _shared_start([route[:-1] for route in routes])]
    return f"{''.join(shared)}.*{_either([route[-1] for route in routes])}"


def _shared_start(routes: Sequence[Route]) -> Iterable[tuple[str, ...]]:
    for steps in zip(*routes, strict=False):
        if len(set(steps)) > 1:
            return
        yield steps


def _either(steps: Sequence[str]) -> str:
    distinct = sorted(set(steps))
    if len(distinct) == 1:
        return distinct[0]
    if all(step.startswith("[") for step in distinct):
        return ANY_ITEM
    dot = "." if distinct[0].startswith(".") else ""
    if len(distinct) > _MOST_ALTERNATIVES or any("(" in step for step in distinct):
        return f"{dot}*"
    return f"{dot}{{{','.join(step.lstrip('.') for step in distinct)}}}"


def names(route: Route) -> list[str]:
    """The variables, attributes and string keys along a route, without its indices."""
    return [found[1] for step in route if (found := _NAME.search(step))]


def variable(route: Route) -> Route:
    """The route up to its last variable or attribute: ``Saver.state['net']`` is ``Saver.state``."""
    while len(route) > 1 and route[-1].startswith("["):
        route = route[:-1]
    return route


def covers(patterns: Iterable[str], holder: str) -> bool:
    """Whether a pattern matches the holder or a path above it. Only ``*`` is special."""
    return any(_compile(pattern).match(holder) for pattern in patterns)


@lru_cache(maxsize=256)
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, pattern.split("*"))) + r"(?:$|[.\[])", re.DOTALL)
