"""Records to JSON and back."""

from __future__ import annotations

import dataclasses
import json
import reprlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from memguard.imports import own_imports

Record = TypeVar("Record")

_LARGEST_NUMBER = 1e30  # far above any count of bytes, and far below what overflows a float


def _members(value: Any) -> dict[str, Any]:
    return vars(value) if dataclasses.is_dataclass(value) else dict(value)


def _number(kind: Callable[[str], float], text: str) -> float:
    if not abs(float(text)) <= _LARGEST_NUMBER:
        raise ValueError(f"the number {reprlib.repr(text)} is out of range")
    return kind(text)


encode: Callable[[object], str] = json.JSONEncoder(default=_members, separators=(",", ":")).encode
parse: Callable[[bytes], Any] = partial(
    json.loads,
    parse_int=partial(_number, int),
    parse_float=partial(_number, float),
    parse_constant=partial(_number, float),
)


def decode(kind: type[Record], data: object) -> Record:
    """Rebuild a record from parsed JSON, or raise ``ValueError``.

    Unknown keys are skipped and missing ones take their defaults, so adding a field to a record
    needs no new log format.
    """
    try:
        return cast(Record, _adapter(cast(Any, kind)).validate_python(data))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ValueError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    with own_imports:
        return TypeAdapter(kind)
