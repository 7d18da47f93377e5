"""The walk: from named roots to the bytes that each route alone keeps alive.

It goes breadth first by route, not by object, so an object gets its shortest name, and a route
with a million objects costs no more than one with a thousand.
"""

from __future__ import annotations

import heapq
import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Container, Iterable, Sequence
from typing import Any

from memguard.interpreter import clocks
from memguard.measure.walk.catalogue import Catalogue, Layout
from memguard.measure.walk.containers import DICT
from memguard.measure.walk.largest import Largest
from memguard.measure.walk.live import LiveState
from memguard.measure.walk.live_layers import LiveLayers
from memguard.measure.walk.owners import Owners
from memguard.measure.walk.pages import Pages
from memguard.measure.walk.sharing import Batch, Shares
from memguard.measure.walk.state_dicts import replaced_blocks
from memguard.measure.walk.tally import LINKS_OF_A_CHAIN, SMALLEST_HOLDING, Tally
from memguard.records import HOST
from memguard.records.observations import Holding
from memguard.records.paths import UNNAMED
from memguard.records.units import KIB
from memguard.runtimes.base import Array, Edge, Graph, Role, runs_for
from memguard.runtimes.mapped import DISK

SAMPLE = 2048  # objects read at one route
_SMALL_SAMPLE = 256  # ... once it has so many that they can only be alike
_ALIKE = 16  # times the sample
_QUEUED_PER_READ = 3  # objects that may wait for their turn, which takes memory too
_GRAPH_NODES = 4000  # for the whole walk
_GRAPH_NODES_EACH = 16  # ... and for a tensor met after that
_GRAPH_SEARCHES = 2  # thorough ones for the age of a graph, at up to 50 ms each
_AGED_TENSORS = 4  # with more graphs at one route, their number says enough
_ONE_OWNER = 4  # references while ``_offer`` looks: the owner's, an edge's, and two of its own

_NUMBERS = {id(int): 32, id(float): 32, id(complex): 32, id(bool): 0, id(type(None)): 0}
_PADDING = 8  # on average, since the allocator rounds up to 16
_TEXT = {id(str), id(bytes)}
_CONTAINERS = {id(cls) for cls in (dict, list, tuple, set, frozenset, OrderedDict)}


class Walk:
    """One walk's state. It refers to the user's objects, so it must be dropped afterwards."""

    def __init__(self, catalogue: Catalogue, live: LiveState) -> None:
        self.seen: dict[int, object] = live.tensors.copy()
        if not live.annotated:  # or the way to a parameter's hooks may lead through one
            self.seen.update(zip(map(id, live.shells), live.shells, strict=True))
        self.counted: set[int] = live.addresses.copy()
        self.tensor_sizes: Counter[str] = Counter()  # by device, the live model aside
        self.state_dicts = 0
        self.objects = 0
        self.live = live
        self.feeders: Container[str] = ()  # the roots that hand out data to train on
        self.deadline = math.inf  # in the thread's processor time
        self.largest: Largest | None = None
        self.has_sampled = self._was_cut = False
        self._catalogue = catalogue
        self._most_seen = 0
        self._sample = SAMPLE
        self._layers = LiveLayers(catalogue, live, self.seen)
        self._owners = Owners(catalogue, self.seen)
        self._shares = Shares()
        self._pages = Pages()
        self._first_claims: dict[int, Tally] = {}  # by the address of a block
        self._reserved: set[int] = set()
        self._nodes_left = _GRAPH_NODES
        self._searches_left = _GRAPH_SEARCHES
        self._tops: dict[str, Tally] = {}
        self._queue: deque[Tally] = deque()

    def reserve(self, roots: Iterable[Edge]) -> None:
        """Keep these objects for their own roots, whatever else leads to them first."""
        for _, obj in roots:
            self.seen[id(obj)] = obj
            self._reserved.add(id(obj))

    def reserve_unread(self, roots: Iterable[Edge]) -> list[Edge]:
        """The same for those that the walk has not read, which it returns, each under one name."""
        unread: dict[int, Edge] = {}
        for root in roots:
            key = id(root[1])
            is_unread = key in self._reserved or key not in self.seen
            if is_unread and id(type(root[1])) not in _NUMBERS:
                unread.setdefault(key, root)
        self.reserve(unread.values())
        return list(unread.values())

    def run(self, roots: Sequence[Edge], most_objects: int, sample: int = SAMPLE) -> bool:
        """Returns whether it came to an end by itself."""
        self._sample, self._was_cut = sample, False
        for name, obj in roots:
            if id(obj) in self._reserved:
                self._reserved.remove(id(obj))
            elif id(obj) in self.seen or id(type(obj)) in _NUMBERS:
                continue
            self.seen[id(obj)] = obj
            if name not in self._tops:
                self._tops[name] = Tally((name,))
                if name in self.feeders:
                    self._tops[name].feeds = True
            self._enqueue(self._tops[name], obj, 1.0)
        most = self.objects + most_objects
        self._most_seen = len(self.seen) + _QUEUED_PER_READ * most_objects
        while self._queue:
            tally = self._queue.popleft()
            if self._gives_way(tally):
                self._queue.append(tally)
                continue
            batch, tally.pending = tally.pending, []
            if self.objects < most and not self._is_late():
                self._read(tally, batch)
            else:
                self._was_cut = tally.cut = True
        return not self._was_cut

    def forget_small(self, names: Iterable[str], smallest: int) -> tuple[list[str], int]:
        """Drop those of these roots that hold next to nothing. Returns them, and their objects."""
        forgotten, objects = [], 0
        for name in names:
            if name in self._tops:
                below = self._tops[name].all_below()
                if sum(t.host for t in below) < smallest and not any(
                    t.models or t.traces or t.devices for t in below
                ):
                    del self._tops[name]
                    forgotten.append(name)
                    objects += sum(t.objects for t in below)
        return forgotten, objects

    def fold(self, most: int) -> tuple[list[Holding], Counter[str]]:
        """The ``most`` notable holdings, and all that was sized by device. Ends the walk."""
        notable: list[Tally] = []
        totals: Counter[str] = Counter()
        for top in self._tops.values():
            top.fold(notable)
            for device, size in top.sizes().items():
                totals[device] += round(size)
        for (device, role), size in self.live.sizes.items():
            if role is not Role.BUFFER:  # those are in the tallies
                totals[device] += size
        kept = heapq.nlargest(most, notable, Tally.interest)
        return [tally.freeze(self.live.trained_shapes) for tally in kept], totals

    def _gives_way(self, tally: Tally) -> bool:
        """Once, for a container with a capacity: what another one keeps too, that keeps longer."""
        obj = tally.pending[0][0]
        if tally.has_given_way or type(obj) is not deque or obj.maxlen is None:
            return False
        tally.has_given_way = True
        return True

    def _is_late(self) -> bool:
        return self.deadline < math.inf and clocks.thread_time() > self.deadline

    def _enqueue(self, tally: Tally, obj: object, weight: float) -> None:
        if not tally.pending:
            self._queue.append(tally)
        tally.pending.append((obj, weight))

    def _read(self, tally: Tally, batch: Batch) -> None:
        batch, shared = self._shares.settle(batch)
        if shared > len(batch) / 2:
            tally.shared = True
        if len(batch) > self._sample:
            batch, self.has_sampled = _thin(batch, self._sample), True
        self.objects += len(batch)
        tally.objects += len(batch)
        tally.count += sum(weight for _, weight in batch)
        containers, share_if_over = [], self._catalogue.turn.share_if_over
        for obj, weight in batch:
            share_if_over()
            layout = self._catalogue.of(obj)
            tally.type_name = tally.type_name or layout.name
            if layout.reader.array:
                self._read_tensor(tally, obj, layout.reader.array, weight, len(batch))
            else:
                tally.host += layout.size(obj) * weight
            if layout.container:
                containers.append((obj, weight))
            if layout.members or layout.native or layout.reader.traces:
                self._read_object(tally, obj, layout, weight)
        if containers:
            self._read_containers(tally, containers)

    def _read_object(self, tally: Tally, obj: object, layout: Layout, weight: float) -> None:
        reader, is_live = layout.reader, id(obj) in self.live.modules
        if reader.model and not is_live:
            tally.models += weight
        if reader.metric:
            tally.metric = True
        if reader.feeds:
            tally.feeds = True
            tally.waits = tally.waits or reader.queues
        traces = reader.traces(obj) if reader.traces else 0
        if layout.native or traces:
            tally.traces += traces * weight
            tally.units += (traces or 1) * weight + (reader.age(obj) if reader.age else 0)
            tally.sized = False
        if layout.members:
            edges = self._layers.take(obj, layout.members) if is_live else layout.members(obj)
            if edges:
                self._offer(tally, edges, weight, layout.name, is_live=is_live)
        if layout.user and id(layout.cls) not in self.seen:
            self._offer(tally, [(UNNAMED, layout.cls)], 1.0, layout.name)

    def _read_containers(self, tally: Tally, batch: Batch) -> None:
        total = 0
        for obj, weight in batch:
            container = self._catalogue.of(obj).container
            length = container.length(obj) if container else 0
            tally.entries += length * weight
            tally.containers += weight
            total += length
        alike = _ALIKE * self._sample
        most = self._sample if total <= alike else _SMALL_SAMPLE
        if total > most:
            # Containers at one route resemble each other more than the entries of one do.
            tally.sampled = self.has_sampled = True
            batch = _thin(batch, max(4, len(batch) * most // total))
        for obj, weight in batch:
            layout = self._catalogue.of(obj)
            assert layout.container is not None
            length = layout.container.length(obj)
            # A small sample is a search for what is new, and a full one measures.
            spread = layout.container.spread if length > self._sample >= SAMPLE else None
            take = spread or layout.container.sample
            edges, read = take(obj, self._sample if length <= alike else most)
            if layout.container is DICT:
                if dict.__contains__(obj, "__builtins__"):
                    continue  # a module's globals, met through a frame
                self._note_state_dict(tally, obj)
            if (capacity := layout.container.capacity(obj)) is not None:
                tally.capacity = (tally.capacity or 0) + capacity * weight
            if len(batch) == 1:
                tally.indices = layout.container.indices(obj)
            self._offer(tally, edges, weight * length / max(1, read), tally.owner)

    def _offer(
        self,
        tally: Tally,
        edges: Iterable[tuple[str, Any]],
        weight: float,
        owner: str,
        *,
        is_live: bool = False,
    ) -> None:
        """Queue what the edges lead to. Small values are charged here, if nothing shares them."""
        seen, references = self.seen, sys.getrefcount
        if len(seen) > self._most_seen:
            self._was_cut = tally.cut = True
            return
        for step, obj in edges:
            kind = id(type(obj))
            if kind in _NUMBERS or (kind in _TEXT and len(obj) < KIB):
                if references(obj) <= _ONE_OWNER:
                    size = _NUMBERS[kind] if kind in _NUMBERS else obj.__sizeof__() + _PADDING
                    tally.host += size * weight
            elif id(obj) in seen:
                if is_live and id(obj) in self._layers.unplaced:
                    self._read_live_tensor(tally, step, owner, obj)
                elif weight > 1:
                    self._shares.meet_again(obj, weight)
            elif kind in _CONTAINERS and not len(obj):
                continue
            elif (layout := self._catalogue.of(obj)).leaf:
                if references(obj) <= _ONE_OWNER:
                    tally.host += layout.size(obj) * weight
            elif is_live and self._layers.is_bare(obj, layout):
                seen[id(obj)] = obj
            else:
                share, others = weight, references(obj) - _ONE_OWNER
                if weight > 1 and others > 0:
                    share = self._share(tally, step, obj, weight, others + 1)
                seen[id(obj)] = obj
                if is_live:  # a model may nest modules under one name any number of times
                    below = tally.child(step, owner)
                else:
                    below = self._descend(tally, step, owner, share)
                if others > 0 and below is not tally:
                    below.co_owned += share
                self._enqueue(below, obj, share)

    def _share(self, tally: Tally, step: str, obj: object, weight: float, references: int) -> float:
        """The first part of its weight, for a sampled object that has several references."""
        may_look = self._owners.edges_read < self.objects + SAMPLE  # a part of the walk's cost
        owners = self._owners.count(obj, references, (id(tally), step), may_look=may_look)
        if owners == 1:
            return weight
        # One owner may be a second holder, whose reference this walk never samples. That doubt
        # is granted once on a route, or entries that link to each other would count without end.
        return self._shares.meet(obj, weight, owners if tally.shared else owners - 1)

    def _descend(self, tally: Tally, step: str, owner: str, weight: float) -> Tally:
        """The tally one step on. A linked list counts as one container of links, at its head."""
        if step not in tally.link:
            if child := tally.children.get(step):
                return child
            link = tally.closes_chain(step)
            if not link:
                return tally.child(step, owner)
            root, *steps = (*tally.route, step)[: -len(link) * LINKS_OF_A_CHAIN]
            tally = self._tops[root]
            for each in steps:
                tally = tally.children[each]
            tally.link = link
        tally.entries += weight / len(tally.link)
        return tally

    def _read_live_tensor(self, module: Tally, step: str, owner: str, tensor: object) -> None:
        """Read the model's own tensor at the first attribute of the model that leads to it."""
        self._layers.unplaced.remove(id(tensor))
        layout = self._catalogue.of(tensor)
        array = layout.reader.array
        if layout.members and id(tensor) in self.live.annotated:
            self._offer(module.child(step, owner), layout.members(tensor), 1.0, layout.name)
        if array is None or id(tensor) not in self.live.buffers:
            return
        graph = array.graph(tensor) if array.graph else None
        blocks = tuple(array.blocks(tensor))
        tally = module  # a model has thousands of buffers too small to need one of their own
        if graph or len(blocks) != 1 or blocks[0][2] >= SMALLEST_HOLDING:
            tally = module.child(step, owner)
            tally.buffer, tally.type_name = True, layout.name
        tally.tensors += 1
        for _, device, size in blocks:
            tally.add(device, size)
        if graph:
            self._read_graph(tally, graph, 1.0, peers=1)

    def _read_tensor(
        self, tally: Tally, tensor: object, array: Array, weight: float, peers: int
    ) -> None:
        tally.tensors += weight
        tally.host += array.overhead * weight
        if size := self._charge(tally, tensor, array, weight, peers):
            tally.tensor_size += size
            if self.largest:
                self.largest.note(tally.route, tensor, array, weight, is_saved=False)
            tally.lent += size if array.is_lent and array.is_lent(tensor) else 0
            tally.visible += array.visible(tensor) * weight if array.visible else size
            if (shape := array.shape(tensor)) in self.live.shapes:
                tally.weight_size += size
                if shape not in tally.shapes:
                    tally.shapes |= {shape}
        if array.graph and (graph := array.graph(tensor)):
            self._read_graph(tally, graph, weight, peers)
        elif array.gradients and (gradients := array.gradients([tensor])):
            self._offer(tally, [(UNNAMED, gradients[0])], weight, tally.owner)

    def _charge(
        self, tally: Tally, tensor: object, array: Array, weight: float, peers: int
    ) -> float:
        sharers = array.sharers(tensor) if weight > 1 and array.sharers else 1
        if sharers > 1 and 2 * sharers >= weight * peers:
            weight = 1.0  # with half of a route's tensors, it leaves room for no block unseen
        charged = 0.0
        for address, device, size in array.blocks(tensor):
            if device != DISK and (times := self._claim(address, weight, sharers)):
                self.tensor_sizes[device] += round(size * times)
                tally.add(device, size * times)
                charged += size * times
                self._first_claims.setdefault(address, tally)
                if device == HOST and weight == 1:
                    tally.unwritten += self._pages.unwritten(address, size)
            elif (first := self._first_claims.get(address, tally)) is not tally:
                first.lent += size * weight
                if weight == 1:
                    del self._first_claims[address]
        return charged

    def _claim(self, address: int, weight: float, sharers: int) -> float:
        """How many blocks like this one a tensor adds to those that are counted."""
        if address in self.counted:
            return self._shares.meet_block_again(address, weight) if weight > 1 else 0.0
        self.counted.add(address)
        return self._shares.meet_block(address, weight, sharers) if sharers > 1 else weight

    def _read_graph(self, tally: Tally, graph: Graph, weight: float, peers: int) -> None:
        before = len(self.seen)
        size, held, whole = graph.explore(self.seen, max(self._nodes_left, _GRAPH_NODES_EACH))
        is_new = len(self.seen) > before
        self._nodes_left -= len(self.seen) - before
        tally.host += size * weight
        tally.graph_size += size * weight
        tally.units += weight
        if peers <= _AGED_TENSORS:
            thorough = is_new and not whole and self._searches_left > 0
            self._searches_left -= thorough
            tally.units += graph.age(thorough=thorough)
        tally.sized = tally.sized and whole
        for obj in held:
            array = self._catalogue.of(obj).reader.array
            if array and (saved := self._charge(tally, obj, array, weight, peers)):
                tally.graph_size += saved
                if self.largest:
                    self.largest.note(tally.route, obj, array, weight, is_saved=True)

    def _note_state_dict(self, tally: Tally, mapping: object) -> None:
        blocks = replaced_blocks(mapping, self.live, self._catalogue)
        if blocks is not None:
            self.state_dicts += 1
            for address, device, size in set(blocks):
                if device != DISK and address not in self.counted:
                    tally.stale += size
                    tally.stale_device = device


def _thin(batch: Batch, most: int) -> Batch:
    """An even sample of ``batch`` that carries the weight of the whole."""
    if len(batch) <= most:
        return batch
    kept = [each for run in runs_for(len(batch), most) for each in batch[run]]
    scale = sum(weight for _, weight in batch) / sum(weight for _, weight in kept)
    return [(obj, weight * scale) for obj, weight in kept]
