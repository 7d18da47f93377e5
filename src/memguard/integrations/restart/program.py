"""The program's own state across a restart: noted at the start, saved, checked and put back."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.errors import RestartError
from memguard.integrations.restart import changes, files, inputs, marks, replay, verify, workers
from memguard.integrations.restart.inventory import Inventory, Route, Scope, spell
from memguard.integrations.restart.point import Point
from memguard.integrations.restart.sources import Sources, edits
from memguard.integrations.restart.stranded import Stranded
from memguard.measure import random_streams
from memguard.records import paths

_MOST_NAMED = 5


@dataclass(frozen=True)
class Restoration:
    extras: Any  # what ``Resumable.save`` returned
    random_states: Mapping[str, object]
    put_back: Callable[..., None] = lambda *_: None  # see ``changes.load``
    ahead: Any = None  # what ``Resumable.read_ahead`` returned

    def restore_random_states(self) -> None:
        random_streams.restore(self.random_states)

    def restore_all(self) -> None:
        self.put_back()
        self.restore_random_states()


class Program:
    """Made as the fit begins. Until ``release`` it holds the objects of the scope."""

    def __init__(self, scope: Scope, settings: Mapping[str, object]) -> None:
        self.sources = Sources(files.started, files.journal.written)
        self._settings = {words: marks.digest(value) for words, value in settings.items()}
        self._inventory = Inventory(scope, frozenset(self.sources.assigned))
        self.stranded = Stranded((route, obj) for route, obj, _ in self._inventory.walk())
        self._input = inputs.position()

    def release(self) -> None:
        self._inventory.release()

    def save(self, scope: Scope, stem: Path, drop: Sequence[str]) -> changes.Saved:
        """Raises ``RestartError`` if a new process could not be brought to the same state."""

        def may_lose(route: Route) -> bool:
            return paths.covers(drop, spell(route)) or self.sources.is_only_added_to(route[-1])

        if pipe := files.journal.read_once:
            raise RestartError(f"{pipe} is a pipe, and cannot be read again")
        if inputs.position() != self._input:
            raise RestartError("the fit reads its standard input, which would begin again")
        self.sources.read_new_modules()
        try:
            found = self._inventory.compare(scope)
            if obstacle := next(self.stranded.obstacles(found), None):
                raise RestartError(obstacle)
            saved = changes.save(self._inventory, found, stem, may_lose)
            expected = verify.expectations(found, files.journal.written)
            under_way = set(map(id, scope.under_way))
            states = {
                each.entry.route: workers.fetch(each.obj, as_noted=id(each.obj) in under_way)
                for each in found
                if workers.are_running(each.obj)
            }
        finally:
            self.release()
        start = self._settings, expected, states, getattr(_hook_handles(), "next_id", 0)
        stem.with_suffix(".start").write_bytes(pickle.dumps(start))
        return saved

    def resume(self, point: Point, stem: Path) -> Restoration:
        """Raises ``RestartError`` if this process does not start as the last one did."""
        extras, states = pickle.loads(stem.with_suffix(".pickle").read_bytes())
        if not stem.with_suffix(".start").exists():  # as 0.2.0 saved it
            return Restoration(extras, states)
        if edited := list(edits(point.sources)):
            raise RestartError(_listed(edited))
        settings, expected, in_workers, hooks = pickle.loads(
            stem.with_suffix(".start").read_bytes()
        )
        differing, repairs = verify.compare(self._inventory, expected)
        differing[:0] = [
            words for words in settings if settings[words] != self._settings.get(words)
        ]
        if differing:
            is_replayed = replay.SEED in os.environ
            advice = (
                "" if is_replayed else " (memguard run --set on_limit=restart repeats its draws)"
            )
            raise RestartError(f"the set-up gave another {_listed(differing)}{advice}")
        put_back = changes.load(self._inventory, stem)
        loaders = [self._inventory.follow(route) for route in in_workers]
        for repair in repairs:
            repair()
        for loader, theirs in zip(loaders, in_workers.values(), strict=True):
            workers.put_back(loader, theirs)
        if handles := _hook_handles():  # or the next hook would take a restored one's place
            handles.next_id = max(handles.next_id, hooks)
        ahead = pickle.loads(stem.with_suffix(".ahead").read_bytes())
        return Restoration(extras, states, put_back, ahead)


def _hook_handles() -> Any:
    """The class that numbers torch's hooks."""
    return getattr(sys.modules.get("torch.utils.hooks"), "RemovableHandle", None)


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
