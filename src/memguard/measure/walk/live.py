"""The model in training: credited first, so that a holder is charged only what it alone keeps."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, filterfalse

from memguard.interpreter.introspect import by_type
from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.roots import Subject
from memguard.runtimes.base import Array, Part, Reader, Role

_LARGEST_PYTREE_NODE = 10_000
# The order in which they claim a shared storage. Gradients are found through the parameters.
_CLAIMS = (Role.PARAMETER, Role.BUFFER, Role.GRADIENT, Role.OPTIMIZER)


class LiveState:
    """Parameters, buffers, gradients and optimizer state, by storage.

    A large model has tens of thousands, so all of one type are read together, in native loops.
    """

    def __init__(
        self, subject: Subject, catalogue: Catalogue, barred: Sequence[object] = ()
    ) -> None:
        self.modules = {id(each): each for each in barred}  # optimizers too
        self.tensors: dict[int, object] = {}
        self.shells: list[object] = []  # library objects that hold some of those and no other data
        self.buffers: set[int] = set()
        self.annotated: set[int] = set()  # parameters with hooks or attributes of their own
        self.addresses: set[int] = set()
        self.sizes: Counter[tuple[str, Role]] = Counter()  # by device and role
        self.shapes: set[tuple[int, ...]] = set()  # of parameters and buffers
        self.trained_shapes: set[tuple[int, ...]] = set()
        self.names: dict[str, Role] = {}  # the last part of each state dict key
        self._catalogue = catalogue
        for model in (subject.model, *subject.companions):
            self._credit_all(model, Role.PARAMETER)
        for optimizer in subject.optimizers:
            self._credit_all(optimizer, Role.OPTIMIZER)

    def credit_optimizers_among(self, objects: Iterable[object]) -> None:
        """Those that train the model. The state that they fill in for it is no growth."""
        for obj in objects:
            trains = self._catalogue.of(obj).reader.trains
            if trains and not self.tensors.keys().isdisjoint(map(id, trains(obj))):
                self._credit_all(obj, Role.OPTIMIZER)

    def _credit_all(self, top: object, top_role: Role) -> None:
        found: dict[Role, list[object]] = {role: [] for role in _CLAIMS}
        for part in self._parts(top, top_role):
            found[part.role] += part.objects
            for name in set(part.names):  # a loss calls its buffer "weight" too
                if self.names.get(name) is not Role.PARAMETER:
                    self.names[name] = part.role
            self.shells += part.shells
        for role in _CLAIMS:
            for tensors in by_type(found[role]):
                reader = self._catalogue.of(tensors[0]).reader
                if reader.array and role is Role.PARAMETER:
                    found[Role.GRADIENT] += self._note_parameters(tensors, reader, reader.array)
                if reader.array:
                    self._credit(tensors, reader.array, role)

    def _parts(self, top: object, top_role: Role) -> Iterator[Part]:
        """The tensors under a module, an optimizer or a JAX pytree."""
        pending = deque([Part(top_role, [top])])
        while pending:
            role, objects, *_ = pending.popleft()
            for group in by_type(objects):
                layout = self._catalogue.of(group[0])
                if layout.reader.state:
                    new = self._enter(group)
                    for part in layout.reader.state(new) if new else ():
                        if part.role is Role.MODULE:
                            pending.append(part)
                        else:  # a walk must meet the user's class, which may hold data too
                            yield part._replace(shells=()) if layout.user else part
                elif layout.reader.array and role is not Role.MODULE:
                    yield Part(role, group)
                elif layout.container and role is not Role.MODULE:
                    sample = layout.container.sample
                    nodes = (sample(node, _LARGEST_PYTREE_NODE)[0] for node in self._enter(group))
                    pending.append(Part(role, [child for edges in nodes for _, child in edges]))

    def _enter(self, modules: list[object]) -> list[object]:
        """Returns those that are new."""
        new = {id(module): module for module in modules if id(module) not in self.modules}
        self.modules |= new
        return list(new.values())

    def _note_parameters(self, tensors: list[object], reader: Reader, array: Array) -> list[object]:
        """Returns their gradients."""
        self.trained_shapes.update(map(array.shape, tensors))
        self.shapes |= self.trained_shapes
        if reader.members:
            self.annotated.update(map(id, compress(tensors, map(reader.members, tensors))))
        return array.gradients(tensors) if array.gradients else []

    def _credit(self, tensors: list[object], array: Array, role: Role) -> None:
        if role is Role.BUFFER:
            self.shapes.update(map(array.shape, tensors))
            self.buffers.update(filterfalse(self.tensors.__contains__, map(id, tensors)))
        self.tensors.update(zip(map(id, tensors), tensors, strict=True))
        for address, device, size in chain.from_iterable(map(array.blocks, tensors)):
            self.sizes[device, role] += 0 if address in self.addresses else size
            self.addresses.add(address)
