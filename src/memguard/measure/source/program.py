"""The user's files, parsed on demand and forgotten when one search ends."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from memguard.interpreter.syntax import parse_quietly
from memguard.measure.source.names import Names, Reference, Scope
from memguard.measure.source.phases import Phases
from memguard.measure.source.uses import Use, find_uses
from memguard.measure.source.writes import Handoff, Write, find_handoffs, find_writes

_MAX_CALL_DEPTH = 3


@dataclass(frozen=True, eq=False)
class File:
    path: str
    order: int  # 0 for the likeliest file
    names: Names
    phases: Phases
    writes: list[Write]
    handoffs: list[Handoff]

    @cached_property
    def uses(self) -> list[Use]:
        return list(find_uses(self.names))


_Kind = TypeVar("_Kind", bound=Write)
_Statements = Callable[[File], list[_Kind]]


class Program:
    """``paths`` come likeliest first."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._texts = {path: _read(path) for path in paths}
        self._files: dict[str, File | None] = {}

    def mentioning(self, *words: str) -> Iterator[File]:
        whole_word = re.compile("|".join(rf"(?<!\w){re.escape(word)}(?!\w)" for word in words))
        for order, (path, text) in enumerate(self._texts.items()):
            if any(word in text for word in words) and whole_word.search(text):
                if path not in self._files:
                    self._files[path] = _parse(path, order, text)
                if file := self._files[path]:
                    yield file

    def writes_through(self, name: str, of: _Statements[_Kind]) -> Iterator[tuple[File, _Kind]]:
        """The writes whose target passes through a name, also in functions it is given to."""
        for file in self.mentioning(name):
            yield from ((file, write) for write in of(file) if _passes(write.target, name))
            for handoff in dict.fromkeys(file.handoffs):
                if _passes(handoff.argument, name):
                    yield from self._follow(handoff, file, _MAX_CALL_DEPTH, of)

    def _follow(
        self, handoff: Handoff, origin: File, depth: int, of: _Statements[_Kind]
    ) -> Iterator[tuple[File, _Kind]]:
        if not depth or not handoff.callee:
            return
        for file, function in self._definitions(handoff.callee, origin):
            parameter = (_parameter(function, handoff.parameter), function)
            for write in of(file):
                target = write.target
                if (target.variable, target.home) == parameter and (
                    target.steps or not write.rebinds
                ):
                    yield file, replace(write, target=handoff.argument.below(*target.steps))
            for onward in dict.fromkeys(file.handoffs):
                if (onward.argument.variable, onward.argument.home) == parameter:
                    argument = handoff.argument.below(*onward.argument.steps)
                    yield from self._follow(replace(onward, argument=argument), file, depth - 1, of)

    def _definitions(self, callee: str, origin: File) -> list[tuple[File, Scope]]:
        found = [
            (file, function)
            for file in self.mentioning(f"def {callee}", f"class {callee}")
            for function in file.names.functions
            if function.name == callee or (function.cls, function.name) == (callee, "__init__")
        ]
        return [each for each in found if each[0] is origin] or found


def _passes(reference: Reference, name: str) -> bool:
    return reference.variable == name or any(step.name == name for step in reference.steps)


def _parameter(function: Scope, given: int | str) -> str | None:
    if isinstance(given, str):
        return given
    positional = function.positional[1:] if function.receiver else function.positional
    return positional[given] if given < len(positional) else None


def _read(path: str) -> str:
    was_cached = path in linecache.cache
    try:
        return "".join(linecache.getlines(path))
    except ValueError:  # a null byte in the path, or bytes that are not text
        return ""
    finally:
        if not was_cached:
            linecache.cache.pop(path, None)


def parse_file(path: str) -> ast.Module | None:
    return parse_quietly(_read(path))


def _parse(path: str, order: int, text: str) -> File | None:
    if (tree := parse_quietly(text)) is None:
        return None
    try:
        names = Names(tree)
        writes, handoffs = list(find_writes(names)), list(find_handoffs(names))
    except (ValueError, RecursionError):
        return None
    return File(path, order, names, Phases(names), writes, handoffs)
