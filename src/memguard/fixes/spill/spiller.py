"""Deciding what to move, moving it a segment at a time, and saying what happened."""

from __future__ import annotations

import sys
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from memguard.fixes.base import Attempt, Protected
from memguard.fixes.spill import segments
from memguard.fixes.spill.arrays import Arrays
from memguard.fixes.spill.blocks import Block, Library, Obstacle
from memguard.fixes.spill.folders import usable_folder
from memguard.fixes.spill.tensors import Tensors
from memguard.fixes.spill.walk import Walk
from memguard.fixes.trim import trim_heap
from memguard.runtimes.mapped import is_mapped
from memguard.units import counted, format_bytes

_Queue = deque[tuple[str, Block]]

# Keeping track of a value takes about 1 KiB, and memory is short. So a backlog moves in rounds
# that double in size, each making room for the next.
_FIRST_ROUND = 4096


@dataclass
class _Tally:
    left: Counter[tuple[str, Obstacle]] = field(default_factory=Counter)
    passed_over: set[Obstacle] = field(default_factory=set)
    moved: Counter[str] = field(default_factory=Counter)
    moved_bytes: int = 0
    setback: str = ""
    failed: bool = False


class Spiller:
    """Spills into ``folder``: by default the temporary folder or, if that is RAM, the working one.

    It keeps no reference to anything it has moved.
    """

    def __init__(self, folder: Path | None) -> None:
        self._wanted = folder
        self._folder: Path | None = None

    def spill(self, holders: list[object], protected: Protected) -> Attempt:
        """Move what can be moved safely from below the holders. Call it with ``gc`` paused."""
        if sys.platform == "win32":
            return Attempt(False, "spilling is not available on Windows")
        tally, limit = _Tally(), _FIRST_ROUND
        while not self._round(holders, protected, limit, tally) and not tally.setback:
            limit *= 2
            trim_heap()
        return Attempt(bool(tally.moved), self._describe(tally), tally.failed)

    def _round(
        self, holders: list[object], protected: Protected, limit: int, tally: _Tally
    ) -> bool:
        """Move up to ``limit`` values, and return whether that was all of them."""
        with ExitStack() as stack:
            queue, is_all = _survey(holders, protected, _libraries(stack), limit, tally)
            waiting = sum(block.size for _, block in queue)
            if waiting >= segments.smallest_worthwhile():
                self._drain(queue, tally)
            elif waiting and is_all:
                tally.setback = f"{format_bytes(waiting)} waits until there is enough for a file"
        return is_all

    def _drain(self, queue: _Queue, tally: _Tally) -> None:
        try:
            while queue:
                self._folder = self._folder or usable_folder(self._wanted)
                _move(_next_batch(queue), self._folder, tally)
        except OSError as error:
            cause = error.strerror or str(error)
            place = f" in {self._folder}" if self._folder else ""
            tally.setback = f"could not write a spill file{place}: {cause[:1].lower()}{cause[1:]}"
            tally.failed = True

    def _describe(self, tally: _Tally) -> str:
        clauses = []
        if tally.moved:
            moved = " and ".join(counted(number, noun) for noun, number in tally.moved.items())
            clauses.append(f"moved {moved} ({format_bytes(tally.moved_bytes)}) to {self._folder}")
        if tally.setback:
            clauses.append(tally.setback)
        left = [f"{counted(n, noun)} {why.value}" for (noun, why), n in tally.left.most_common()]
        if Obstacle.SMALL in tally.passed_over:
            left.append(f"values {Obstacle.SMALL.value}")
        if Obstacle.PROTECTED in tally.passed_over:
            left.append(f"objects {Obstacle.PROTECTED.value}")
        if left:
            clauses.append(f"left alone {', '.join(left)}")
        if clauses:
            return "; ".join(clauses)
        if Obstacle.SPILLED in tally.passed_over:
            return f"everything is {Obstacle.SPILLED.value}"
        return "found no tensors or arrays"


def _libraries(stack: ExitStack) -> list[Library]:
    """The imported libraries. The user's torch function modes are off until ``stack`` closes."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    tensors = Tensors(torch, is_mapped) if torch else None
    if tensors:
        stack.enter_context(tensors.storages.unobserved())
    arrays = Arrays(numpy, tensors, is_mapped) if numpy else None
    return [library for library in (tensors, arrays) if library]


def _survey(
    holders: list[object], protected: Protected, libraries: list[Library], limit: int, tally: _Tally
) -> tuple[_Queue, bool]:
    walk = Walk(libraries, protected, limit)
    walk.run(holders)
    queue: _Queue = deque()
    # Replaced, because each round meets again whatever the earlier ones left.
    tally.left, tally.passed_over = walk.left, walk.passed_over
    for library, values in walk.found.items():
        for block in library.blocks(values):
            is_protected = block.address in protected.addresses
            if obstacle := Obstacle.PROTECTED if is_protected else block.obstacle():
                tally.left[library.noun, obstacle] += len(block.members)
            else:
                queue.append((library.noun, block))
    return queue, walk.room > 0


def _next_batch(queue: _Queue) -> _Queue:
    batch: _Queue = deque()
    size = 0
    while queue and size < segments.SEGMENT_BYTES:
        batch.append(queue.popleft())
        size += batch[-1][1].size
    return batch


def _move(batch: _Queue, folder: Path, tally: _Tally) -> None:
    segment = segments.Segment(folder, [(block.address, block.size) for _, block in batch])
    for offset in segment.offsets:
        # Popped, because a block keeps its arrays' old memory alive.
        noun, block = batch.popleft()
        if block.move(segment, offset, segment.expect_copy(offset, block.address, block.size)):
            tally.moved[noun] += len(block.members)
            tally.moved_bytes += block.size
        else:
            tally.left[noun, Obstacle.BUSY] += len(block.members)
    segment.page_out()
