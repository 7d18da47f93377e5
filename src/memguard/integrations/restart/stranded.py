"""What a fit may leave in its process that can be neither saved nor made again by the set-up."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from types import FrameType, ModuleType
from typing import Any

from memguard.integrations.restart import marks, objects
from memguard.integrations.restart.inventory import Found, Route, spell
from memguard.interpreter.introspect import instance_dict, is_a
from memguard.measure.user_code import is_user_file
from memguard.measure.walk.members import CACHED_FUNCTION
from memguard.measure.walk.tracked import instances_of

_HOOK_TABLES = "_backward_hooks", "_post_accumulate_grad_hooks"
# Each is whole only once it is closed, and cannot be continued. The test is for one being written.
_STREAMS: dict[str, Callable[[Any], object]] = {
    "gzip.GzipFile": lambda file: not file.closed and file.writable(),
    "bz2.BZ2File": lambda file: not file.closed and file.writable(),
    "lzma.LZMAFile": lambda file: not file.closed and file.writable(),
    "zipfile.ZipFile": lambda archive: archive.fp and archive.mode != "r",
    "tarfile.TarFile": lambda archive: not archive.closed and archive.mode != "r",
    "pyarrow.parquet.ParquetWriter": lambda writer: writer.is_open,
}


class Stranded:
    """Made as the fit begins."""

    def __init__(self, held: Iterable[tuple[Route, object]]) -> None:
        self._hooks = {route: hooks for route, obj in held if (hooks := _hooks_of(obj))}
        self._misses = _misses_of_caches()

    def obstacles(self, found: Iterable[Found]) -> Iterator[str]:
        for each in found:
            route = each.entry.route
            if _hooks_of(each.obj) != self._hooks.get(route, []):
                yield f"the fit has changed the hooks of {spell(route)}, which cannot be saved"
            for name in _files_opened_late(each):
                yield f"the fit has opened {spell((*route, name))}, and might not do so again"
            for name, value in each.members.items():
                is_database = marks.is_of(value, "sqlite3", "Connection")
                if is_database and _holds(attrgetter("in_transaction"), value):
                    yield f"{spell((*route, name))} has changes that are not committed"
        for name, is_unfinished in _STREAMS.items():
            if any(_holds(is_unfinished, each) for each in objects.instances_named(name)):
                yield f"a {name} is open for writing, and a new process could not continue it"

    def doubts(self) -> list[str]:
        """Most cached functions give the same again, so these are no reason to refuse."""
        return [
            f"the cache of {name} began empty, which matters if that draws random numbers"
            for name, misses in _misses_of_caches().items()
            if misses > self._misses.get(name, 0)
        ]


def _holds(test: Callable[[Any], object], obj: object) -> bool:
    with suppress(Exception):  # it is closed, or half made
        return bool(test(obj))
    return False


def _hooks_of(obj: object) -> list[str]:
    """A tensor's, as far as they are the program's own."""
    if not marks.is_plain_tensor(obj):
        return []
    hooks = (hook for table in _HOOK_TABLES for hook in (getattr(obj, table, None) or {}).values())
    return list(filter(None, map(_name_if_own, hooks)))


def _files_opened_late(found: Found) -> list[Any]:
    """As in ``if epoch == 2: log = open(...)``, where ``if log:`` would then skip every row."""
    if not (type(found.obj) is FrameType or is_a(found.obj, ModuleType)):
        return []  # an attribute's hook runs again
    were_none = (name for name in found.changed if found.entry.places.get(name) == repr(None))
    files = ((name, found.members.get(name)) for name in were_none)
    return [
        name
        for name, file in files
        if issubclass(type(file), io.IOBase) and not objects.is_data(file)
        if _holds(lambda each: each.writable(), file)
    ]


def _misses_of_caches() -> dict[str, int]:
    named = ((_name_if_own(each), each) for each in instances_of(CACHED_FUNCTION))
    return {name: each.cache_info().misses for name, each in named if name}


def _name_if_own(function: Any) -> str:
    """Empty for a library's."""
    function = instance_dict(function).get("__wrapped__") or getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    return code.co_name if code and is_user_file(code.co_filename) else ""
