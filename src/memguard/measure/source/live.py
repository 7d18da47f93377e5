"""What the live objects on a holder's route add to a search of the source, and to the advice."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain, islice

from memguard.interpreter.introspect import (
    class_dict,
    class_name,
    class_package,
    mro,
)
from memguard.measure.source.liveness import Running
from memguard.measure.user_code import is_user_class
from memguard.measure.walk.resolve import Resolver
from memguard.records import paths
from memguard.runtimes.base import Edge, attributes

Trail = list[list[object]]

_SETTINGS_READ = 32
_MOST_OWNERS = 256
_CONTENTS_READ = 512
_LONGEST_SETTING = 64
_ARRAY_LIBRARIES = ("numpy", "jax", "jaxlib")


def nearby(resolver: Resolver, trail: Trail) -> list[Edge]:
    """The attributes of the holder and its owners, the program's variables, and theirs."""
    near = [obj for objects in reversed(trail[:-1]) for obj in objects[:1]]
    variables = [edge for tier in resolver.roots.tiers for edge in tier]

    def parts(obj: object) -> list[Edge]:
        """A walk passes over a layer's settings."""
        return [*resolver.edges(obj, _SETTINGS_READ), *attributes(obj)]

    own = [edge for obj in trail[-1][:1] for edge in attributes(obj)]
    own += (edge for obj in near for edge in parts(obj))
    settings = (  # in ``self.config`` or ``args``
        edge
        for _, obj in (*own, *variables)[:_MOST_OWNERS]
        if not resolver.catalogue.of(obj).leaf
        for edge in parts(obj)
    )
    return [*own, *variables, *settings]


def numbers(nearby: list[Edge]) -> dict[str, float | None]:
    """The numbers that the holder's source may name: those nearest to the holder win."""
    found: dict[str, float | None] = {}
    for step, value in nearby:
        if value is None or type(value) is float or (type(value) is int and abs(value) < 2**63):
            for name in paths.names((step,)):
                found.setdefault(name, value)
    return found


def running(resolver: Resolver, trail: Trail, nearby: list[Edge]) -> Running:
    """A name counts as a setting only if it has one value wherever it is found."""
    values: dict[str, set[object]] = defaultdict(set)
    for step, value in nearby:
        kind = type(value)
        is_short_text = type(value) is str and len(value) <= _LONGEST_SETTING
        is_plain = value is None or kind is bool or kind is int or is_short_text
        for name in paths.names((step,)):
            values[name].add(value if is_plain else ...)
    settings = {name: min(each, key=id) for name, each in values.items() if len(each) == 1}
    classes = {id(type(obj)): type(obj) for obj in chain(resolver.variables(), *trail)}
    bases = [base for cls in classes.values() if is_user_class(cls) for base in mro(cls)]
    return Running(
        {name: value for name, value in settings.items() if value is not ...},
        dict(resolver.roots.scopes),
        {frame.f_code.co_name for frame in resolver.roots.frames},
        {name for base in bases if not is_user_class(base) for name in list(class_dict(base))},
    )


def contents(resolver: Resolver, trail: Trail) -> tuple[frozenset[str], bool]:
    """Libraries' classes on and below the route, and whether its tensors are all arrays."""
    below = [*trail[-1], *islice(resolver.sample_below(trail[-1]), _CONTENTS_READ)]
    classes = {id(type(obj)): type(obj) for obj in chain(*trail[:-1], below)}
    bases = [base for cls in classes.values() for base in mro(cls) if not is_user_class(base)]
    arrays = [type(obj) for obj in below if resolver.catalogue.of(obj).reader.array]
    return (
        frozenset(f"{class_package(base)}.{class_name(base)}" for base in bases),
        bool(arrays) and all(class_package(cls) in _ARRAY_LIBRARIES for cls in arrays),
    )
