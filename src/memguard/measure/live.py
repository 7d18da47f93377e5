"""The model in training: credited first, so that a holder is charged only what it alone keeps."""

from __future__ import annotations

from collections import Counter

from memguard.measure.catalogue import Catalogue
from memguard.measure.roots import Subject
from memguard.runtimes.base import Array, Role

_LARGEST_PYTREE_NODE = 10_000


class LiveState:
    """Parameters, buffers, gradients and optimizer state, by storage."""

    def __init__(self, subject: Subject, catalogue: Catalogue) -> None:
        self.modules: dict[int, object] = {}  # by id; optimizers too
        self.tensors: dict[int, object] = {}
        self.buffers: set[int] = set()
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
        pending: list[tuple[Role, str, object]] = [(top_role, "", top)]
        while pending:
            role, name, obj = pending.pop()
            if obj is None or id(obj) in self.modules or id(obj) in self.tensors:
                continue
            layout = self._catalogue.of(obj)
            if layout.reader.array and role is not Role.MODULE:
                self._credit(obj, layout.reader.array, role, name)
            elif layout.reader.state:
                self.modules[id(obj)] = obj
                pending.extend(layout.reader.state(obj))
            elif layout.container and role is not Role.MODULE:  # a JAX pytree
                self.modules[id(obj)] = obj
                edges, _ = layout.container.sample(obj, _LARGEST_PYTREE_NODE)
                pending.extend((role, "", child) for _, child in edges)

    def _credit(self, tensor: object, array: Array, role: Role, name: str) -> None:
        self.tensors[id(tensor)] = tensor
        for address, device, size in array.blocks(tensor):
            if address not in self.roles:
                self.roles[address] = role
                self.sizes[device, role] += size
        if role is Role.BUFFER:
            self.buffers.add(id(tensor))
        elif role is not Role.PARAMETER:
            return
        self.names[name] = role
        self.shapes.add(shape := array.shape(tensor))
        if role is Role.PARAMETER:
            self.trained_shapes.add(shape)
            if array.gradient and (gradient := array.gradient(tensor)) is not None:
                self._credit(gradient, array, Role.GRADIENT, name)
