"""What the search needs to know about one kind of model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from memguard.measure.layers.calls import Call


class Family(Protocol):
    remark: str  # how the layers are run, for the note

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        """Each sublayer, with what the user would type after the layer to reach it."""

    def is_runnable(self, layer: Any) -> bool:
        """False for a mere container or placeholder."""

    def known_call(self, path: str, layer: Any) -> Call | None:
        """How the model calls the layer, where that is on record."""

    def guessed_call(self, layer: Any) -> Call | None:
        """A call that may suit the layer, when running its parent did not show one."""

    def tap(self, copy: Any, note: Callable[[Call | None], None]) -> None:
        """Make a copy of a layer report how it is called."""

    def run_once(self, copy: Any, call: Call) -> None:
        """One eager forward pass."""

    def prepare(self, copy: Any, call: Call) -> AbstractContextManager[Callable[[], None]]:
        """A function that runs the copy as training would, and returns when it has finished."""
