"""The one interface behind which an array library's knowledge sits."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from memguard.interpreter.introspect import instance_dict, own_attributes
from memguard.records.paths import UNNAMED
from memguard.records.units import KIB

Block = tuple[int, str, int]  # address (or another identity), device, bytes

Edge = tuple[str, object]  # a step of a route, and the object it leads to
Sampler = Callable[[Any, int], tuple[list[Edge], int]]  # edges, and the entries they stand for

SCALARS = frozenset(id(cls) for cls in (bool, int, float, type(None)))
_TABLES = frozenset(id(cls) for cls in (dict, OrderedDict, set))
_MOST_NUMBERS = 8  # in a setting such as a kernel's size
_LONGEST_RUN = 8
_FEWEST_RUNS = 8


class Role(Enum):
    """What an object is to the model in training. The values are fields of ``Breakdown``."""

    MODULE = "module"
    PARAMETER = "parameters"
    BUFFER = "buffers"
    GRADIENT = "gradients"
    OPTIMIZER = "optimizer_state"

    __hash__ = object.__hash__  # Enum's own is written in Python, and a walk asks for each tensor


class Container(NamedTuple):
    """How to read one type of container."""

    length: Callable[[Any], int]
    sample: Sampler
    capacity: Callable[[Any], int | None] = lambda _: None
    indices: Callable[[Any], int | None] = lambda _: None  # how many, if its keys are such
    spread: Sampler | None = None  # sizes the whole better, but is slower to meet new entries


class Array(NamedTuple):
    """How to read one type of tensor."""

    blocks: Callable[[Any], Iterable[Block]]  # the whole storages that it keeps alive
    shape: Callable[[Any], tuple[int, ...]]
    overhead: int  # host bytes of bookkeeping for each instance
    visible: Callable[[Any], int] | None = None  # bytes it shows, where views exist
    sharers: Callable[[Any], int] | None = None  # how many tensors use its storage
    graph: Callable[[Any], Graph | None] | None = None
    gradients: Callable[[list[Any]], list[object]] | None = None  # those that these tensors have
    is_lent: Callable[[Any], bool] | None = None  # its library did not allocate it: a file's, say
    dtype: Callable[[Any], str] = lambda tensor: str(tensor.dtype.name)


class Part(NamedTuple):
    """Submodules, or tensors with one role. What is neither is passed over."""

    role: Role
    objects: list[Any]
    names: Iterable[str] = ()  # the last part of their keys in a state dict
    shells: Sequence[object] = ()  # known to hold these tensors and no other data


class Graph(Protocol):
    """The autograd graph behind one tensor."""

    def age(self, *, thorough: bool = False) -> int:
        """A number that rises as the graph spans more steps. Cheap for a graph of any size.

        Only a ``thorough`` search gets through a step that has thousands of small nodes.
        """

    def explore(self, seen: dict[int, object], most: int) -> tuple[int, list[object], bool]:
        """Visit about ``most`` new nodes: their bytes, what they hold, and whether that is all."""


@dataclass(frozen=True, slots=True)
class Reader:
    """How to read instances of one type. With no field set, they hold nothing of interest."""

    array: Array | None = None
    container: Container | None = None
    members: Callable[[Any], Iterable[Edge]] | None = None  # replaces the plain attribute listing
    state: Callable[[list[Any]], Iterable[Part]] | None = None  # of many instances at once
    age: Callable[[Any], int] | None = None  # rises for as long as a native object may be filling
    traces: Callable[[Any], int] | None = None
    model: bool = False  # a module, an optimizer or a traced graph
    trains: Callable[[Any], list[Any]] | None = None  # set for an optimizer: its parameters
    feeds: bool = False  # it hands out data to train on
    queues: bool = False  # it keeps what one thread or process has made until another takes it
    metric: bool = False  # gathers state until it is reset
    native: bool = False  # holds memory that cannot be sized


INERT = Reader()


class DeviceCounters(NamedTuple):
    in_use: int
    reserved: int | None  # all that the allocator has taken from the card, where it says
    peak: int  # 0 where there is no such counter
    capacity: int | None = None  # what the allocator may use, where it says
    uuid: str | None = None
    split: int | None = None  # free parts of segments that are in use, where it counts them
    private: int = 0  # reserved for pools that serve no other request, such as CUDA graphs'
    runs_trials: bool = False  # a library borrows what it can get, and then empties the cache
    setting: str = ""  # ``NAME=value`` against fragmentation, if there is one that is not on


class PinnedMemory(NamedTuple):
    in_use: int = 0
    cached: int = 0


DeviceReader = tuple[str, Callable[[], DeviceCounters | None]]  # None: the device is not in use


class Pool(NamedTuple):
    in_use: int = 0
    peak: int = 0


class Runtime:
    """What one library knows. Nothing here may run user code or start a device."""

    def reader(self, cls: type) -> Reader | None:
        """How to read instances of ``cls``, if it is one of this library's types."""
        return None

    def natively_held(self) -> tuple[type, ...]:
        """The types of array whose Python objects its native code may keep alive."""
        return ()

    def reading(self) -> AbstractContextManager[object]:
        """The context in which this library's readers are safe to call."""
        return nullcontext()

    def device_readers(self) -> Iterable[DeviceReader]:
        """One for each accelerator that the program has started."""
        return ()

    def devices(self, failures: dict[str, str] | None = None) -> Mapping[str, DeviceCounters]:
        """Allocator counters of those in use. One that cannot be read is noted in ``failures``."""
        counters, failures = {}, {} if failures is None else failures
        try:
            for name, read in self.device_readers():
                try:
                    if found := read():
                        counters[name] = found
                except Exception as error:  # as from an allocator that keeps no statistics
                    failures[name] = type(error).__name__
        except Exception as error:
            failures[f"{type(self).__name__}'s devices"] = type(error).__name__
        return counters

    def pool(self) -> Pool:
        """The contents of the pool from which the library takes its host tensors, if it has one."""
        return Pool()

    def pinned_memory(self) -> PinnedMemory:
        """Host memory that it has locked for transfers, which the kernel counts as shared."""
        return PinnedMemory()

    def outside_malloc(self) -> int:
        """Host bytes in use that the library has from an allocator of its own."""
        return 0

    def compiled(self) -> Iterable[Edge]:
        """Roots for compilation caches that no variable of the program leads to."""
        return ()

    def release_cache(self) -> None:
        """Return a caching allocator's free blocks to the device."""


def holds_nothing(member: Any) -> bool:
    """Whether this is a setting or an empty table, as most attributes of a layer are."""
    kind = type(member)
    if id(kind) in SCALARS:
        return True
    if kind is str:
        return len(member) < KIB
    if kind is tuple or kind is list:
        return len(member) <= _MOST_NUMBERS and SCALARS.issuperset(map(id, map(type, member)))
    return id(kind) in _TABLES and not member


def named(attributes: dict[Any, Any]) -> list[Edge]:
    return [("." + name, value) for name, value in attributes.items() if type(name) is str]


def attributes(obj: object) -> list[Edge]:
    return named(own_attributes(obj))


def wrapping(attribute: str) -> Callable[[Any], list[Edge]]:
    """The members of a wrapper, which a route passes through without a step."""
    return lambda wrapper: [(UNNAMED, instance_dict(wrapper).get(attribute))]


def stride_for(length: int, most: int) -> int:
    """An odd stride does not fall into step with entries that alternate."""
    return 1 if length <= most else -(-length // most) | 1


def runs_for(length: int, most: int) -> list[slice]:
    """An even sample in short runs, since only neighbours show what entries share."""
    if length <= most:
        return [slice(length)]
    run = min(_LONGEST_RUN, most // _FEWEST_RUNS)
    if run <= 1:
        return [slice(n * length // most, n * length // most + 1) for n in range(most)]
    stride = stride_for(-(-length // run), most // run)
    if stride % 5 == 0:  # nor in step with what a program does every tenth or hundredth time
        stride += 2
    return [slice(start, start + run) for start in range(stride // 2 * run, length, stride * run)]
