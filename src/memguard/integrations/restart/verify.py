"""Step 3 of a restart: what the fit has not changed must be the same after the new set-up.

A number or a path that is not, such as a start time, a folder named by the clock or a setting from
a file that was edited, is given its old value. Other text may be a secret, and data is large, so
those are only compared.
"""

from __future__ import annotations

import datetime
import numbers
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

from memguard.integrations.restart import files, marks, objects
from memguard.integrations.restart.inventory import Found, Inventory, Route, kind_of, spell

# By route: the mark, the number or order of a container's entries, and what each place held.
Expected = dict[Route, tuple[object, object, dict[Hashable, tuple[object, ...]]]]

_KEPT = (type(None), numbers.Number, datetime.date, datetime.time, datetime.timedelta, range, Enum)
_SHORTEST_STAMP = 6  # digits. Fewer tell a class or a layer from another


def expectations(found: Sequence[Found], written: set[str]) -> Expected:
    """``written`` has the paths that the run has made, which any text may be a part of."""
    expected: Expected = {}
    names = "\n".join(written)
    for obj, entry, members, changed, is_changed in found:
        is_refilled = is_changed and not (members and _is_saved_by_place(obj))
        if not (is_refilled or objects.is_iterator(obj) or _is_the_environment(members)):
            places = {k: _expect(v, names) for k, v in members.items() if k not in changed}
            outline = None if is_changed else _outline(obj, members)
            if entry.mark or outline is not None or places:
                expected[entry.route] = entry.mark, outline, places
    return expected


def compare(inventory: Inventory, expected: Expected) -> tuple[list[str], list[Callable[[], None]]]:
    """What differs for good, and what would give the rest their old values."""
    differing, repairs = [], []
    for route, (mark, outline, places) in expected.items():
        try:
            obj = inventory.follow(route)
        except KeyError:  # a leftover of work that this set-up could skip, or its holder differs
            continue
        entry, members = inventory.entry_of(obj), inventory.members_of(obj) or {}
        if outline == 0 and hasattr(obj, "clear") and len(obj):  # such as a list of earlier saves
            repairs.append(obj.clear)
        elif entry is None or entry.mark != mark or outline not in (None, _outline(obj, members)):
            differing.append(spell(route))
        else:
            members = {key: v for key, v in members.items() if not inventory.object_at(v)}
            for key, repair in _differing_places(obj, members, places):
                if repair:
                    repairs.append(repair)
                else:
                    differing.append(spell((*route, key)))
    return differing, repairs


def _differing_places(
    obj: object, members: dict[Any, object], places: dict[Hashable, tuple[object, ...]]
) -> Iterator[tuple[Hashable, Callable[[], None] | None]]:
    for key, (kind, old, *rest) in places.items():
        if key not in members:
            continue
        new = members[key]
        is_other_object = kind == "object" and (marks.is_scalar(new) or kind_of(new) != old)
        is_other_text = kind == "text" and marks.digest(new) != old and [_unstamped(new)] != rest
        if is_other_object or is_other_text:
            yield key, None
        elif kind == "value" and not _is_as_good(new, old):
            is_assignable = isinstance(obj, dict) or not objects.is_container(obj)
            yield key, partial(objects.assign, obj, key, old) if is_assignable else None


def _is_the_environment(members: dict[Any, object]) -> bool:
    """A copy of it, which a scheduler fills differently for each launch."""
    return type(path := members.get("PATH")) is str and path == os.environ.get("PATH")


def _is_saved_by_place(obj: object) -> bool:
    return objects.has_names(obj) or not objects.is_container(obj)


def _outline(obj: Any, members: dict[Any, object]) -> object:
    if not objects.is_container(obj):
        return None
    return marks.digest(list(members)) if members else len(obj)


def _expect(value: Any, names: str) -> tuple[object, ...]:
    if not marks.is_scalar(value):
        return "object", kind_of(value)
    is_number = isinstance(value, _KEPT) or marks.is_of(value, "numpy", "bool_")
    if is_number and not (isinstance(value, Enum) and "<locals>" in type(value).__qualname__):
        return "value", value
    if isinstance(value, str | PurePath) and _is_a_path(str(value), names):
        return "value", value
    return "text", marks.digest(value), _unstamped(value) or "none"


def _is_a_path(text: str, names: str) -> bool:
    is_near = os.path.exists(text) or (
        text[1:].count(os.sep) and os.path.isdir(os.path.dirname(text))
    )
    return bool(is_near) or not text or (len(text) > 3 and text in names)


def _unstamped(value: object) -> str | None:
    """For a text that is told from another run's only by a time or a random name."""
    if not isinstance(value, str | PurePath):
        return None
    stamps = "".join(files.STAMP.findall(str(value)))
    return (
        marks.digest(files.STAMP.sub("#", str(value))) if len(stamps) >= _SHORTEST_STAMP else None
    )


def _is_as_good(new: Any, old: Any) -> bool:
    """Whether it is the same, or is this process's own: its id, its clock, its scratch folder."""
    if not marks.is_scalar(new):
        return False
    if repr(new) == repr(old) or (type(new) is int and new == os.getpid()):
        return True
    if type(new) is float:
        age = time.time() - files.started
        return any(0 <= clock() - new <= age for clock in (time.monotonic, time.perf_counter))
    if not (isinstance(new, str | PurePath) and isinstance(old, str | PurePath) and str(old)):
        return False
    return os.path.exists(new) and (not os.path.exists(old) or os.path.samefile(new, old))
