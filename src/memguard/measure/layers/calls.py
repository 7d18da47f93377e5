"""How a layer is called, with shapes in place of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memguard.records import HOST

_SETTINGS = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Shape:
    dims: tuple[int, ...]
    dtype: str
    device: str = HOST


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    autocast: str | None = None  # torch's autocast dtype at the time

    def fill(self, make: Callable[[Shape], Any]) -> Any:
        """``(args, kwargs)`` with a tensor for each shape."""
        return _map(lambda x: make(x) if isinstance(x, Shape) else x, (self.args, self.kwargs))


def describe(
    args: Any, kwargs: Any, shape_of: Callable[[Any], Shape | None], autocast: str | None = None
) -> Call | None:
    """The call with these arguments, or ``None`` if one of them cannot be made up again."""

    def describe_leaf(value: Any) -> Any:
        if type(value) in _SETTINGS:
            return value
        if shape := shape_of(value):
            return shape
        raise TypeError

    try:
        return Call(_map(describe_leaf, tuple(args)), _map(describe_leaf, kwargs), autocast)
    except Exception:  # this runs inside the user's forward pass, which has to go on
        return None


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, dict | list | tuple):
        for part in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(part)
    else:
        yield nest


def _map(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _map(function, value) for key, value in nest.items()}
    if isinstance(nest, list):
        return [_map(function, part) for part in nest]
    if isinstance(nest, tuple):
        parts = [_map(function, part) for part in nest]
        return getattr(type(nest), "_make", tuple)(parts)
    return function(nest)
