"""The model in training: credited first, so that a holder is charged only what it alone keeps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, compress

from memguard.measure.catalogue import Catalogue
from memguard.measure.roots import Subject
from memguard.runtimes.base import Array, Bundle, Role

_LARGEST_PYTREE_NODE = 10_000
_MODULE, _PARAMETER = Role.MODULE, Role.PARAMETER  # looking up a member is slow before 3.12


class LiveState:
    """Parameters, buffers, gradients and optimizer state, by storage."""

    def __init__(self, subject: Subject, catalogue: Catalogue) -> None:
        self.modules: dict[int, object] = {}  # by id; optimizers too
        self.tensors: dict[int, object] = {}
        self.buffers: set[int] = set()
        self.annotated: set[int] = set()  # parameters with hooks or attributes of their own
        self.roles: dict[int, Role] = {}  # by address
        self.sizes: Counter[tuple[str, Role]] = Counter()  # by device and role
        self.shapes: set[tuple[int, ...]] = set()  # of parameters and buffers
        self.trained_shapes: set[tuple[int, ...]] = set()
        self.names: dict[str, Role] = {}  # the last part of each state dict key
        self._catalogue = catalogue
        self._credit_all(subject.model, Role.PARAMETER)
        for optimizer in subject.optimizers:
            self._credit_all(optimizer, Role.OPTIMIZER)

    def _credit_all(self, top: object, top_role: Role) -> None:
        found = self._gather(top, top_role)
        for array, parameters in self._by_type(found[Role.PARAMETER]):
            self.trained_shapes.update(map(array.shape, parameters))
            if array.gradient:
                found[Role.GRADIENT] += map(array.gradient, parameters)
        for array, buffers in self._by_type(found[Role.BUFFER]):
            self.shapes.update(map(array.shape, buffers))
            self.buffers.update(map(id, buffers))
        self.shapes |= self.trained_shapes
        for role, objects in found.items():
            for array, tensors in self._by_type(objects):
                self._credit(tensors, array, role)

    def _gather(self, top: object, top_role: Role) -> dict[Role, list[object]]:
        found: dict[Role, list[object]] = {role: [] for role in Role}
        modules, tensors, layout_of = self.modules, self.tensors, self._catalogue.of
        pending: list[tuple[Role, str, object]] = [(top_role, "", top)]
        while pending:
            role, name, obj = pending.pop()
            if type(obj) is Bundle:
                found[role] += obj
            elif obj is None or id(obj) in modules or id(obj) in tensors:
                continue
            elif (reader := (layout := layout_of(obj)).reader).array and role is not _MODULE:
                tensors[id(obj)] = obj
                found[role].append(obj)
                self.names[name] = role
                if role is _PARAMETER and reader.members and reader.members(obj):
                    self.annotated.add(id(obj))
            elif reader.state:
                modules[id(obj)] = obj
                pending += reader.state(obj)
            elif layout.container and role is not _MODULE:  # a JAX pytree
                modules[id(obj)] = obj
                edges, _ = layout.container.sample(obj, _LARGEST_PYTREE_NODE)
                pending += [(role, "", child) for _, child in edges]
        return found

    def _by_type(self, objects: list[object]) -> Iterator[tuple[Array, list[object]]]:
        """The tensors among the objects, with the way to read each group."""
        types = list(map(id, map(type, objects)))
        for wanted in dict.fromkeys(types):
            group = list(compress(objects, map(wanted.__eq__, types)))
            if array := self._catalogue.of(group[0]).reader.array:
                yield array, group

    def _credit(self, tensors: list[object], array: Array, role: Role) -> None:
        self.tensors.update(zip(map(id, tensors), tensors, strict=True))
        # A buffer is often an expanded view, which shows more than it owns.
        quickly = None if role is Role.BUFFER else array.blocks_of_all
        blocks = quickly(tensors) if quickly else None
        roles, sizes = self.roles, defaultdict[str, int](int)
        for address, device, size in blocks or chain.from_iterable(map(array.blocks, tensors)):
            if address not in roles:
                roles[address] = role
                sizes[device] += size
        self.sizes.update({(device, role): size for device, size in sizes.items()})
