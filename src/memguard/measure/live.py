"""The model in training: credited first, so that a holder is charged only what it alone keeps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from memguard.measure.catalogue import Catalogue
from memguard.measure.roots import Subject
from memguard.runtimes.base import Array, Role

_LARGEST_PYTREE_NODE = 10_000
_MODULE, _PARAMETER = Role.MODULE, Role.PARAMETER  # looking up a member is slow before 3.12

_Found = tuple[str, object, Array]  # a tensor's name in its module, the tensor, and how to read it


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
        found: dict[Role, list[_Found]] = {role: [] for role in Role}
        modules, tensors, layout_of = self.modules, self.tensors, self._catalogue.of
        pending: list[tuple[Role, str, object]] = [(top_role, "", top)]
        layout = layout_of(top)
        while pending:
            role, name, obj = pending.pop()
            if obj is None or id(obj) in modules or id(obj) in tensors:
                continue
            if type(obj) is not layout.cls:  # tensors come in long runs of one type
                layout = layout_of(obj)
            reader = layout.reader
            if reader.array and role is not _MODULE:
                tensors[id(obj)] = obj
                found[role].append((name, obj, reader.array))
                if role is _PARAMETER and reader.members and reader.members(obj):
                    self.annotated.add(id(obj))
            elif reader.state:
                modules[id(obj)] = obj
                pending += reader.state(obj)
            elif layout.container and role is not _MODULE:  # a JAX pytree
                modules[id(obj)] = obj
                edges, _ = layout.container.sample(obj, _LARGEST_PYTREE_NODE)
                pending += [(role, "", child) for _, child in edges]
        found[Role.GRADIENT] += self._gradients(found[Role.PARAMETER])
        for role, group in found.items():
            self._credit(group, role)
        self.buffers.update(id(buffer) for _, buffer, _ in found[Role.BUFFER])
        self.trained_shapes |= self._describe(found[Role.PARAMETER], Role.PARAMETER)
        self.shapes |= self.trained_shapes | self._describe(found[Role.BUFFER], Role.BUFFER)

    def _gradients(self, parameters: list[_Found]) -> Iterator[_Found]:
        for name, parameter, array in parameters:
            if array.gradient and (gradient := array.gradient(parameter)) is not None:
                self.tensors[id(gradient)] = gradient
                yield name, gradient, self._catalogue.of(gradient).reader.array or array

    def _credit(self, group: list[_Found], role: Role) -> None:
        roles = self.roles
        sizes: dict[str, int] = defaultdict(int)
        for _, tensor, array in group:
            for address, device, size in array.blocks(tensor):
                if address not in roles:
                    roles[address] = role
                    sizes[device] += size
        self.sizes.update({(device, role): size for device, size in sizes.items()})

    def _describe(self, group: list[_Found], role: Role) -> set[tuple[int, ...]]:
        """Note the names of these tensors, and give their shapes."""
        self.names |= {name: role for name, _, _ in group}
        return {array.shape(tensor) for _, tensor, array in group}
