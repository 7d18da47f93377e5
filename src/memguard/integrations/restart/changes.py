"""Step 2 of a restart: what the fit has changed is saved beside the checkpoint, and put back."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple

from memguard.errors import RestartError
from memguard.integrations.restart import marks, objects
from memguard.integrations.restart.inventory import Found, Inventory, Route, entries_of, spell
from memguard.interpreter.introspect import class_name, instance_dict, is_a
from memguard.records.redaction import redact
from memguard.records.units import MIB, format_bytes

_SMALL = 8 * MIB  # more than this may be the leak itself


class Change(NamedTuple):
    """One of ``set``, ``delete``, ``fill`` and ``put``, with the object that it is done to."""

    act: str
    target: Any
    key: Any = None
    value: Any = None


class Saved(NamedTuple):
    left: list[str]  # what was not saved, since it may be lost
    largest: str  # of what was, if it is not small


def save(
    inventory: Inventory, found: Sequence[Found], stem: Path, may_lose: Callable[[Route], bool]
) -> Saved:
    """Raises ``RestartError`` for a change that cannot be saved."""
    changes, left, largest = [], [], (_SMALL, "")
    views = _storages(found)
    for route, change in (each for one in found if one.is_changed for each in _of(one, inventory)):
        try:
            size = _Pickler(trial := _Counter(), trial, inventory, views).write(change)
        except Exception as error:
            if change.act == "set" and _is_needless(change, found):
                continue
            if not may_lose(route):
                reason = redact(str(error))
                raise RestartError(
                    f"{spell(route)} has changed in the fit, and cannot be saved ({reason})"
                ) from None
            size = sys.maxsize
        held = change.value if change.act == "set" else change.target
        if size > _SMALL and may_lose(route) and isinstance(held, list | dict | set | deque):
            left.append(spell(route))
            changes += [change._replace(value=_emptied(held))] if change.act == "set" else []
        else:
            changes.append(change)
            largest = max(largest, (size, f"{spell(route)} ({format_bytes(size)})"))
    with (
        stem.with_suffix(".changes").open("wb") as file,
        stem.with_suffix(".bytes").open("wb") as raw,
    ):
        _Pickler(file, raw, inventory, views).dump([tuple(change) for change in changes])
    return Saved(left, largest[1])


def load(inventory: Inventory, stem: Path) -> Callable[..., None]:
    """Returns what puts them back. Every object is found first, since that moves some."""
    with (
        stem.with_suffix(".changes").open("rb") as file,
        stem.with_suffix(".bytes").open("rb") as raw,
    ):
        changes = [Change(*each) for each in _Unpickler(file, raw, inventory).load()]
    puts = {id(c.target): inventory.access_to(c.target) for c in changes if c.act == "put"}

    def put_back(but: Callable[[object, object], bool] = lambda target, key: False) -> None:
        for act, target, key, value in changes:
            if but(target, None if act == "fill" else key):
                continue
            if act == "fill" and key is not None:  # the order of a dict's keys, with the new values
                objects.refill(target, [(k, value[k] if k in value else target[k]) for k in key])
            elif act == "fill":
                objects.refill(target, value)
            elif access := puts.get(id(target)):
                access.put(target, value)
            else:
                objects.assign(target, key, *[value] * (act == "set"))

    return put_back


def _of(found: Found, inventory: Inventory) -> Iterator[tuple[Route, Change]]:
    obj, route, members = found.obj, found.entry.route, found.members
    if access := inventory.access_to(obj):
        yield route, Change("put", obj, value=access.get(obj))
    elif objects.has_names(obj) and members:  # the other entries are settings, and may be secrets
        new = {key: members[key] for key in found.changed if key in members}
        yield route, Change("fill", obj, list(members), new)
    elif objects.is_container(obj) and hasattr(obj, "clear"):
        yield route, Change("fill", obj, value=entries_of(obj))
    elif objects.is_container(obj):
        raise RestartError(f"a member of {spell(route)} has changed, and cannot be replaced")
    else:
        for key in (key for key in found.changed if type(key) is str):  # not a layer's weights
            change = Change("set", obj, key, members[key]) if key in members else None
            yield (*route, key), change or Change("delete", obj, key)


def _is_needless(change: Change, found: Sequence[Found]) -> bool:
    """A resource, or a variable that the loop made. It makes that again, or fails aloud."""
    is_variable = type(change.target) is FrameType or is_a(change.target, ModuleType)
    owners = (each.entry for each in found if each.obj is change.target)
    is_new = is_variable and change.key not in next(owners).places
    return is_new or objects.is_resource(change.value)


def _emptied(container: Any) -> Any:
    empty = container.copy()
    empty.clear()
    return empty


def _storages(found: Sequence[Found]) -> dict[object, Route]:
    tensors = [each for each in found if marks.is_plain_tensor(each.obj) and each.obj.numel()]
    return {_storage(each.obj): each.entry.route for each in reversed(tensors)}


def _storage(tensor: Any) -> object:
    return tensor.device, tensor.dtype, tensor.untyped_storage().data_ptr()


def _function(code: bytes, module: str, defaults: Any, keyword_defaults: Any) -> FunctionType:
    function = FunctionType(marshal.loads(code), vars(import_module(module)), argdefs=defaults)
    function.__kwdefaults__ = keyword_defaults
    return function


class _Counter(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += (length := memoryview(data).nbytes)
        return length

    def tell(self) -> int:
        return self.size


class _Pickler(pickle.Pickler):
    """What the set-up makes is saved as its route. Tensors go to ``raw``, a block at a time."""

    def __init__(self, file: Any, raw: Any, inventory: Inventory, views: dict[object, Route]):
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._raw, self._inventory, self._views = raw, inventory, views
        self._tensors: dict[int, tuple[object, object]] = {}

    def write(self, change: Change) -> int:
        self.dump(tuple(change))
        return int(self._raw.tell())

    def persistent_id(self, obj: Any) -> object:
        if type(obj) in (str, int, float):
            entry = self._inventory.object_at(obj)
            return ("id", *entry.route) if entry else None
        if type(obj) is objects.Copy:
            is_plain = marks.is_plain_tensor(obj.tensor)
            return self._values(obj.tensor) if is_plain else ("other", obj.tensor.detach())
        if (entry := self._inventory.entry_of(obj)) and entry.cls is not tuple:
            return "route", *entry.route
        if marks.is_plain_tensor(obj):
            if id(obj) not in self._tensors:
                self._tensors[id(obj)] = obj, self._tensor(obj)
            return self._tensors[id(obj)][1]
        if not objects.is_machinery(type(obj)):
            return None
        if objects.is_data(obj):  # whole, since its parts are machinery too
            return "pickled", pickle.dumps(obj)
        raise pickle.PicklingError(f"it holds a {class_name(type(obj))}")

    def reducer_override(self, obj: Any) -> Any:
        """A lambda has no name to be found by. One with a closure would lose what it shares."""
        if type(obj) is not FunctionType or "<" not in obj.__qualname__ or obj.__closure__:
            return NotImplemented
        module = obj.__globals__.get("__name__", "")
        if instance_dict(sys.modules.get(module)) is not obj.__globals__ or vars(obj):
            return NotImplemented
        return _function, (
            marshal.dumps(obj.__code__),
            module,
            obj.__defaults__,
            obj.__kwdefaults__,
        )

    def _tensor(self, tensor: Any) -> object:
        """A ``state_dict`` that was not copied follows the weights, and must go on doing so."""
        if route := self._views.get(_storage(tensor)):
            return "view", route, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        is_parameter = type(tensor) is not sys.modules["torch"].Tensor
        return *self._values(tensor), tensor.requires_grad and tensor.is_leaf, is_parameter

    def _values(self, tensor: Any) -> tuple[object, ...]:
        start = self._raw.tell()
        for block in marks.blocks(tensor):
            self._raw.write(block)
        kind = str(tensor.dtype).removeprefix("torch.")
        return "values", len(self._tensors), start, kind, tuple(tensor.shape), str(tensor.device)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], raw: io.BufferedReader, inventory: Inventory) -> None:
        super().__init__(file)
        self._raw, self._inventory = raw, inventory
        self._tensors: dict[object, object] = {}

    def persistent_load(self, saved: Any) -> object:
        kind, *details = saved
        if kind == "other":
            return details[0]
        if kind == "pickled":
            return pickle.loads(details[0])
        if kind in ("route", "id"):
            found = self._follow(tuple(details))
            return id(found) if kind == "id" else found
        if saved not in self._tensors:
            self._tensors[saved] = self._view(*details) if kind == "view" else self._read(*details)
        return self._tensors[saved]

    def _follow(self, route: Route) -> Any:
        with suppress(KeyError):
            return self._inventory.follow(route)
        raise RestartError(f"the set-up no longer makes {spell(route)}")

    def _view(self, route: Route, *layout: object) -> object:
        return self._follow(route).detach().as_strided(*layout)

    def _read(
        self, _serial: int, start: int, kind: str, shape: Any, device: str, *flags: bool
    ) -> object:
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, kind), device="cpu")
        self._raw.seek(start)
        if (
            tensor.numel()
            and self._raw.readinto(tensor.view(-1).view(torch.uint8).numpy()) < tensor.nbytes
        ):
            raise RestartError(f"{self._raw.name} has been cut short")
        requires_grad, is_parameter = flags or (False, False)
        tensor = tensor.to(device).requires_grad_(requires_grad)
        return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
