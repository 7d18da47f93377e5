"""What a program holds as its fit begins, and what of that has changed since."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import CO_OPTIMIZED
from types import ModuleType
from typing import Any, NamedTuple

from memguard.integrations.restart import marks, objects
from memguard.interpreter.introspect import class_name, instance_dict, is_a
from memguard.measure import user_code
from memguard.records.redaction import HIDDEN, is_name

Route = tuple[Hashable, ...]
_LONGEST_KEPT = 1000  # characters. A longer text is remembered by its digest


@dataclass(frozen=True)
class Scope:
    """Where a fit's state is, besides the program's variables."""

    roots: Mapping[str, object]
    saved: Iterable[object] = ()  # weights, optimizers and streams that the adapter sees to
    only: Sequence[tuple[object, Collection[str]]] = ()  # objects with these attributes alone
    with_variables: bool = True
    under_way: Sequence[object] = ()  # loaders whose pass a resume would read again


class Link(NamedTuple):
    """A place that holds an object, and not a number or a text."""

    route: Route | None  # None: the object was not there as the fit began
    kind: str


@dataclass
class Entry:
    route: Route
    cls: type
    reference: weakref.ref[Any] | None
    mark: object = None  # of an object that is not looked into
    places: dict[Hashable, object] = field(default_factory=dict)  # a Link, or a scalar's mark


class Found(NamedTuple):
    """An object that was there as the fit began, and how it differs now."""

    obj: Any
    entry: Entry
    members: dict[Any, object]
    changed: list[Hashable]  # the places that were set or deleted
    is_changed: bool


class View:
    """The objects of a scope as they are now, and the routes to them."""

    def __init__(self, scope: Scope, assigned: Collection[str] = ()) -> None:
        self._assigned = assigned
        self._focus(scope)

    def walk(self) -> Iterator[tuple[Route, object, dict[Any, object] | None]]:
        queue = deque[tuple[Route, object]](((name,), obj) for name, obj in self._roots.items())
        seen: dict[int, object] = {}
        while queue:
            route, obj = queue.popleft()
            if id(obj) not in seen and not marks.is_scalar(obj):
                seen[id(obj)] = obj
                yield route, obj, (members := self.members_of(obj))
                queue.extend(((*route, key), each) for key, each in (members or {}).items())

    def access_to(self, obj: object) -> objects.Access | None:
        return objects.access_to(obj, is_saved=id(obj) in self._saved)

    def follow(self, route: Route) -> Any:
        """The object that is there now. Raises ``KeyError`` if none is."""
        if route not in self._followed:
            *before, last = route
            members = self.members_of(self.follow(tuple(before))) if before else self._roots
            self._followed[route] = (members or {})[last]
        return self._followed[route]

    def _focus(self, scope: Scope | None) -> None:
        scope = scope or Scope({}, with_variables=False)
        self._roots: dict[Any, object] = {
            **scope.roots,
            **(_variables() if scope.with_variables else {}),
        }
        self._saved = {id(obj): obj for obj in scope.saved}
        self._only = {id(obj): names for obj, names in scope.only}
        self._followed: dict[Route, object] = {}

    def members_of(self, obj: object) -> dict[Any, object] | None:
        if is_a(obj, ModuleType):
            is_root = self._roots.get(f"<{instance_dict(obj).get('__name__')}>") is obj
            return objects.public(instance_dict(obj)) if is_root else None
        if self.access_to(obj) or objects.is_iterator(obj):
            return None
        members = objects.members(obj, self._assigned)
        if (names := self._only.get(id(obj))) is not None:
            own = members if objects.is_machinery(type(obj)) else None
            return (own or {}) | {n: v for n, v in instance_dict(obj).items() if n in names}
        if members and id(obj) in self._saved:
            members.pop("state", None)  # an optimizer's
        return members


class Inventory(View):
    """After ``release`` it keeps no object alive."""

    def __init__(self, scope: Scope, assigned: Collection[str] = ()) -> None:
        super().__init__(scope, assigned)
        self._entries: dict[int, Entry] = {}
        self._replaced: set[int] = set()
        walked = list(self.walk())
        for route, obj, _ in walked:
            can_refer = type(obj).__weakrefoffset__ and not is_a(obj, weakref.ProxyType)
            self._entries[id(obj)] = Entry(
                route, type(obj), weakref.ref(obj) if can_refer else None
            )
        for _, obj, members in walked:
            entry = self._entries[id(obj)]
            entry.mark, entry.places = self._mark(obj, members), self._places(members)

    def compare(self, scope: Scope) -> list[Found]:
        self._focus(scope)
        self._replaced = set()
        walked = [(obj, members) for _, obj, members in self.walk()]
        known = [(obj, m, self._mark(obj, m), e) for obj, m in walked if (e := self.entry_of(obj))]
        # What cannot be put back in place counts as new, so that it is replaced where it is held.
        self._replaced = {
            id(obj)
            for obj, _, mark, entry in known
            if mark != entry.mark and not (self.access_to(obj) or hasattr(type(obj), "clear"))
        }
        found = []
        for obj, members, mark, entry in known:
            if id(obj) not in self._replaced:
                now, then = self._places(members), entry.places
                changed = [key for key in now | then if now.get(key) != then.get(key)]
                is_reordered = objects.is_container(obj) and list(now) != list(then)
                is_changed = bool(changed) or mark != entry.mark or is_reordered
                found.append(Found(obj, entry, members or {}, changed, is_changed))
        return found

    def release(self) -> None:
        self._focus(None)

    def entry_of(self, obj: object) -> Entry | None:
        """An address alone does not tell, since a new object may have taken it."""
        entry = self._entries.get(id(obj))
        if entry is None or id(obj) in self._replaced:
            return None
        is_same = entry.reference() is obj if entry.reference else entry.cls is type(obj)
        return entry if is_same else None

    def object_at(self, value: object) -> Entry | None:
        """For a number that is an object's ``id``, which is another in each process."""
        return self._entries.get(value) if type(value) is int else None

    def _mark(self, obj: Any, members: object) -> object:
        if access := self.access_to(obj):
            return marks.digest(access.get(obj))
        if id(obj) in self._saved:
            return None
        if objects.is_data(obj):
            return marks.digest(obj)
        if objects.is_iterator(obj):
            return marks.position(obj)
        if not (objects.is_container(obj) and len(obj)):
            return None
        if members is not None:
            is_keyed = is_a(obj, dict) and not objects.has_names(obj)
            return marks.digest(list(map(self._plain, obj))) if is_keyed else None
        if self.object_at(next(iter(obj))) is None:
            return marks.digest(obj if type(obj) in (list, tuple, set) else entries_of(obj))
        return marks.digest(list(obj.values()) if is_a(obj, dict) else len(obj))

    def _plain(self, key: object) -> object:
        entry = self.object_at(key) or self.entry_of(key)
        return entry.route if entry else key

    def _places(self, members: dict[Any, object] | None) -> dict[Hashable, object]:
        return {key: self._place(value) for key, value in (members or {}).items()}

    def _place(self, value: Any) -> object:
        if not marks.is_scalar(value):
            entry = self.entry_of(value)
            return Link(entry.route if entry else None, kind_of(value))
        is_long = isinstance(value, str | bytes) and len(value) > _LONGEST_KEPT
        return marks.digest(value) if is_long else repr(value)


def by_class(callbacks: Iterable[object]) -> dict[str, object]:
    """Roots whose names do not depend on where other kinds of callback stand in the list."""
    named: dict[str, object] = {}
    for callback in callbacks:
        name = class_name(type(callback))
        while name in named:
            name += "'"
        named[name] = callback
    return named


def kind_of(obj: Any) -> str:
    return class_name(obj if is_a(obj, type) else type(obj))


def entries_of(container: Any) -> list[object]:
    return list(container.items() if is_a(container, dict) else container)


def spell(route: Route) -> str:
    """As the program would write it, more or less."""
    keys = (HIDDEN if type(key) is str and not is_name(key) else key for key in route[1:])
    steps = (f".{s}" if type(s) is str and s.isidentifier() else f"[{s!r}]" for s in keys)
    root = "" if str(route[0]).startswith("<") and route[1:] else str(route[0])
    return (root + "".join(steps)).lstrip(".")


def _variables() -> dict[str, object]:
    """The program's modules, and its code that is running outside their top level.

    A debugger or a profiler may run a script in no module, or leave a second ``__main__``.
    """
    named = ((instance_dict(each).get("__name__"), each) for each in user_code.user_modules())
    modules = {f"<{name}>": each for name, each in named if sys.modules.get(str(name)) is each}
    spaces = {id(instance_dict(each)) for each in modules.values()}
    frames = reversed(user_code.user_frames(threading.get_ident()))
    running = (
        f for f in frames if f.f_code.co_flags & CO_OPTIMIZED or id(f.f_globals) not in spaces
    )
    return {**{f"<{depth} {f.f_code.co_name}>": f for depth, f in enumerate(running)}, **modules}
