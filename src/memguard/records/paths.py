"""Holder paths: routes from a root to a variable, written as the user would type them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from memguard.records.redaction import HIDDEN, is_name, redact

# A root's name, then steps such as ".outputs", "[*]", "['loss']" or "[3]".
Route = tuple[str, ...]

ANY_ITEM = "[*]"
CLOSURE = ".<closure>."
DEFAULT = ".<default>."
LOCALS = ".<locals>."
LAST_ERROR = "sys.last_traceback"
UNNAMED = ""  # a step with no spelling, such as from a function cache to its results

_MOST_ALTERNATIVES = 4
_ATTRIBUTE = re.compile(r"(\.(?:<\w+>\.)?)(?!<\w+>$|\w+\('.*'\)$|\w+\[\*\]$)(.*)", re.DOTALL)
_NAME = re.compile(r"(?:^|\.|\[')([^\W\d]\w*)(?:'\])?$")
_OUT_OF_REACH = re.compile(r"(.+)\.<(locals|closure|default)>(?:\.([^\W\d].*|[{*<].*)|.*)")
_ALTERNATIVES = re.compile(r"\{(?=[^{}]*,)([^{}]*>\.[^{}]*)\}")  # of which some are out of reach
_REGISTERED = re.compile(r"<registered (?:[\w.]|<\w+>)*?(\w+|<\w+>)>")
_WHERE = {"locals": "in", "closure": "captured by", "default": "a default argument of"}

# A walk reads attributes, where the user would type the property that Lightning has for them.
_PUBLIC: tuple[tuple[Route, Route], ...] = (
    (("._accelerator_connector", "._strategy_flag"), (".strategy",)),
    (("._accelerator_connector", ".strategy"), (".strategy",)),
    (("._accelerator_connector", ".accelerator"), (".accelerator",)),
    (("._accelerator_connector", "._accelerator_flag"), (".accelerator",)),
    (("._accelerator_connector", ".precision_plugin"), (".precision_plugin",)),
    (("._accelerator_connector", "._precision_plugin_flag"), (".precision_plugin",)),
    (("._accelerator_connector", ".checkpoint_io"), (".strategy", ".checkpoint_io")),
    ((".strategy", "._checkpoint_io"), (".strategy", ".checkpoint_io")),
    ((".strategy", "._lightning_module"), (".lightning_module",)),
    ((".strategy", "._optimizers"), (".optimizers",)),
    ((".strategy", ".lr_scheduler_configs"), (".lr_scheduler_configs",)),
    (("._logger_connector", "._callback_metrics"), (".callback_metrics",)),
    (("._logger_connector", "._logged_metrics"), (".logged_metrics",)),
    (("._logger_connector", "._progress_bar_metrics"), (".progress_bar_metrics",)),
    ((".predict_loop", "._predictions"), (".predict_loop", ".predictions")),
    ((".fit_loop", "._combined_loader", "._iterables"), (".train_dataloader",)),
    (
        (".fit_loop", ".epoch_loop", ".val_loop", "._combined_loader", "._iterables"),
        (".val_dataloaders",),
    ),
    (("model", "._trainer"), ("model", ".trainer")),
    (("trainer", "._loggers"), ("trainer", ".loggers")),
    ((".trainer", "._loggers"), (".trainer", ".loggers")),
    # It notes a loader's arguments under these names, which no class could give an attribute.
    ((".__dataset",), (".dataset",)),
    ((".__sampler",), (".sampler",)),
    ((".__batch_sampler",), (".batch_sampler",)),
    ((".__collate_fn",), (".collate_fn",)),
)


def spell(routes: Sequence[Route]) -> str:
    """One expression for routes that share a cause: ``model.net[*].{mean,var}``.

    A route keeps every name, to be followed again. This hides those that may be secrets.
    """
    return _join(list(dict.fromkeys(_redacted(_as_typed(route)) for route in routes)))


def plain(route: Route) -> str:
    return readable(spell([route]))


def readable(path: str) -> str:
    """For reading, and not for patterns: ``rows[*] (in load)`` for ``load.<locals>.rows[*]``."""
    path = _ALTERNATIVES.sub(_readable_alternatives, _REGISTERED.sub(r"the callback \1", path))
    if not (found := _OUT_OF_REACH.fullmatch(path)):
        return "the last error's traceback" if path == LAST_ERROR else path
    owner, kind, name = readable(found[1]), found[2], found[3]
    if not name:
        return f"the variables in {owner}"
    return f"{name} ({_WHERE[kind]} {owner})"


def _readable_alternatives(found: re.Match[str]) -> str:
    """A scope that they share goes before the braces."""
    alternatives = found[1].split(",")
    scopes, _, variables = zip(*(each.rpartition(">.") for each in alternatives), strict=True)
    if len(set(scopes)) == 1:
        return f"{scopes[0]}>.{{{','.join(variables)}}}"
    return f"{{{', '.join(map(readable, alternatives))}}}"


def _redacted(route: Route) -> Route:
    return tuple(_redacted_step(step) for step in route)


def _redacted_step(step: str) -> str:
    """``setattr`` takes any text for a name, so a part that is no name hides all of it."""
    if (attribute := _ATTRIBUTE.fullmatch(step)) and not is_name(attribute[2]):
        return attribute[1] + HIDDEN
    return step if attribute else redact(step)


def _as_typed(route: Route) -> Route:
    for private, public in _PUBLIC:
        if private[-1] in route:
            for at in reversed(range(len(route))):
                if route[at : at + len(private)] == private:
                    route = (*route[:at], *public, *route[at + len(private) :])
    return route


def _join(routes: Sequence[Route]) -> str:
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


def overlap(routes: Iterable[Route], others: Sequence[Route]) -> bool:
    """Whether one of these leads through one of those, or the other way round."""
    return any(a[: len(b)] == b[: len(a)] for a in routes for b in others)


def covers(patterns: Iterable[str], holder: str) -> bool:
    """Whether a pattern matches the holder or a path above it. Only ``*`` is special."""
    return any(_compile(pattern).match(holder) for pattern in patterns)


def covers_routes(patterns: Sequence[str], routes: Sequence[Route]) -> bool:
    """The same, whether or not the pattern spells out private attributes and hidden names."""
    if not patterns:
        return False
    spellings = spell(routes), _join(routes), _join(list(map(_as_typed, routes)))
    return any(covers(patterns, spelling) for spelling in spellings)


@lru_cache(maxsize=256)
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, pattern.split("*"))) + r"(?:$|[.\[])", re.DOTALL)
