"""Records to JSON and back."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

Record = TypeVar("Record")
Decoder = Callable[[Any], Any]


def _members(value: Any) -> dict[str, Any]:
    return vars(value) if dataclasses.is_dataclass(value) else dict(value)


encode: Callable[[object], str] = json.JSONEncoder(default=_members, separators=(",", ":")).encode


def decode(kind: type[Record], data: object) -> Record:
    """Rebuild a record from parsed JSON, or raise ``TypeError`` or ``ValueError``.

    Unknown keys are skipped and missing ones take their defaults, so adding a field to a record
    needs no new log format.
    """
    return cast(Record, _decoder(cast(Any, kind))(data))


@cache
def _decoder(hint: Any) -> Decoder:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return _decoder(str)
    if origin in (Union, UnionType):
        (present,) = (_decoder(argument) for argument in arguments if argument is not NoneType)
        return lambda data: None if data is None else present(data)
    if origin is Mapping:
        value = _decoder(arguments[1])
        return lambda data: {key: value(each) for key, each in _expect(data, dict).items()}
    if origin is tuple and arguments[-1] is ...:
        item = _decoder(arguments[0])
        return lambda data: tuple(map(item, _expect(data, list)))
    if origin is tuple:
        items = [_decoder(argument) for argument in arguments]
        return lambda data: tuple(f(x) for f, x in zip(items, _expect(data, list), strict=True))
    if dataclasses.is_dataclass(hint):
        return _record_decoder(hint)
    if issubclass(hint, Enum):
        return cast(Decoder, hint)
    accepted = (int, float) if hint in (int, float) else (hint,)
    return lambda data: _expect(data, *accepted)


def _record_decoder(kind: Any) -> Decoder:
    fields = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}
    return lambda data: kind(
        **{name: fields[name](x) for name, x in _expect(data, dict).items() if name in fields}
    )


def _expect(data: Any, *kinds: type) -> Any:
    if not isinstance(data, kinds):
        raise TypeError(f"expected {kinds[0].__name__}, found {type(data).__name__}")
    return data
