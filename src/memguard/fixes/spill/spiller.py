"""Deciding what to move, moving it a segment at a time, and saying what happened."""

from __future__ import annotations

import sys
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from memguard.fixes.base import Attempt, Protected
from memguard.fixes.spill import segments
from memguard.fixes.spill.arrays import Arrays
from memguard.fixes.spill.blocks import Allocation, Library, Obstacle
from memguard.fixes.spill.bookmarks import Bookmarks
from memguard.fixes.spill.folders import usable_folder
from memguard.fixes.spill.slices import Slice
from memguard.fixes.spill.tensors import Tensors
from memguard.interpreter import turns
from memguard.interpreter.introspect import is_a
from memguard.records.units import MIB, counted, format_bytes

_Queue = deque[tuple[str, Allocation]]

_SECONDS_PER_CALL = 0.75  # after which no further slice or file is begun
_VALUES_PER_SLICE = 2048  # keeping track of one takes about 1 KiB, and memory is short
_VALUES_TRIED = 128
_MAY_PASS = {Obstacle.SHARED, Obstacle.BUSY, Obstacle.PROTECTED, Obstacle.GRAD}


@dataclass
class _Tally:
    left: Counter[tuple[str, Obstacle]] = field(default_factory=Counter)
    passed_over: set[Obstacle] = field(default_factory=set)
    moved: Counter[str] = field(default_factory=Counter)
    moved_bytes: int = 0
    setback: str = ""
    failed: bool = False


class Spiller:
    """Spills one holder into ``folder``, a little at a time. It keeps no reference to a value.

    By default the folder is the temporary one or, if that is in RAM, the working directory.
    """

    def __init__(self, folder: Path | None) -> None:
        self._wanted = folder
        self._folder: Path | None = None
        self._bookmarks = Bookmarks()
        self._is_addressed = False

    def spill(self, holders: list[object], protected: Protected) -> Attempt:
        """Move what can be moved safely from below the holders. Call it with ``gc`` paused."""
        if obstacle := _obstacle():
            return Attempt(False, obstacle)
        tally, deadline = _Tally(), time.monotonic() + _SECONDS_PER_CALL
        with ExitStack() as stack:
            libraries = _libraries(stack)
            while has_more := self._spill_slice(holders, protected, libraries, tally, deadline):
                if time.monotonic() > deadline:
                    break
        note, left_some = self._describe(tally), bool(tally.left)
        return Attempt(bool(tally.moved), note, tally.failed, has_more, left_some)

    def can_spill(self, holders: list[object], protected: Protected) -> bool:
        """Whether any of the first few values would move. It writes nothing."""
        if _obstacle():
            return False
        with ExitStack() as stack:
            stretch = Slice(_libraries(stack), protected, {}, _VALUES_TRIED)
            stretch.read(holders)
            return bool(self._movable(stretch, protected))

    def _spill_slice(
        self,
        holders: list[object],
        protected: Protected,
        libraries: list[Library],
        tally: _Tally,
        deadline: float,
    ) -> bool:
        """Returns whether there is more to do now."""
        # Small values must fill the larger files of a long run too.
        limit = _VALUES_PER_SLICE * (1 + min(3, segments.smallest_worthwhile() // MIB))
        stretch = Slice(libraries, protected, self._bookmarks.marks, limit)
        is_last, moved_before = stretch.read(holders), tally.moved_bytes
        queue = self._movable(stretch, protected)
        if (numpy := sys.modules.get("numpy")) is not None:  # another thread may want to resize it
            holders[:] = [None if is_a(each, numpy.ndarray) else each for each in holders]
        turns.share_turn()
        waiting = sum(block.size for _, block in queue)
        if is_last and 0 < waiting < segments.smallest_worthwhile():
            tally.setback = f"{format_bytes(waiting)} waits until there is enough for a file"
        else:
            self._drain(queue, stretch, tally, deadline)
        tally.left += stretch.left
        tally.passed_over |= stretch.passed_over
        if queue or tally.setback:  # this slice is to be read again
            return not tally.setback
        put_off = not _MAY_PASS.isdisjoint({*stretch.passed_over, *(o for _, o in stretch.left)})
        moved = tally.moved_bytes > moved_before
        self._bookmarks.note_slice(stretch.marks, moved=moved, put_off=put_off)
        if is_last and (starts_over := self._bookmarks.end_pass()):
            tally.left.clear()  # or it would be counted twice
        return not is_last or starts_over

    def _movable(self, stretch: Slice, protected: Protected) -> _Queue:
        found = [
            (library.noun, block)
            for library, values in stretch.found.items()
            for block in library.blocks(values)
        ]
        stretch.found.clear()
        # Only a sample of the program's numbers is known, so one match stands for all.
        self._is_addressed |= any(_has_any(block, protected.numbers) for _, block in found)
        queue: _Queue = deque()
        for noun, block in found:
            if self._is_addressed:
                stretch.left[noun, Obstacle.ADDRESSED] += len(block.members)
            elif block.address in protected.addresses:
                stretch.left[noun, Obstacle.PROTECTED] += len(block.members)
            elif obstacle := block.obstacle():
                stretch.left[noun, obstacle] += len(block.members)
            else:
                queue.append((noun, block))
        return queue

    def _drain(self, queue: _Queue, stretch: Slice, tally: _Tally, deadline: float) -> None:
        try:
            while queue:
                self._folder = self._folder or usable_folder(self._wanted)
                _move(_next_batch(queue), self._folder, stretch, tally)
                if time.monotonic() > deadline:
                    return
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


def _obstacle() -> str | None:
    if sys.platform == "win32":
        return "spilling is not available on Windows"
    if not turns.others_can_wait():
        return "other threads run without a GIL, so no value can be exchanged"
    return None


def _libraries(stack: ExitStack) -> list[Library]:
    """The imported libraries. The user's torch function modes are off until ``stack`` closes."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    tensors = Tensors(torch) if torch else None
    if tensors:
        stack.enter_context(tensors.storages.unobserved())
    arrays = Arrays(numpy, tensors) if numpy else None
    return [library for library in (tensors, arrays) if library]


def _has_any(block: Allocation, numbers: Sequence[int]) -> bool:
    return bisect_left(numbers, block.address) < bisect_left(numbers, block.address + block.size)


def _next_batch(queue: _Queue) -> _Queue:
    batch: _Queue = deque()
    size = 0
    while queue and size < segments.SEGMENT_BYTES:
        batch.append(queue.popleft())
        size += batch[-1][1].size
    return batch


def _move(batch: _Queue, folder: Path, stretch: Slice, tally: _Tally) -> None:
    segment = segments.Segment(folder, [(block.address, block.size) for _, block in batch])
    for offset in segment.offsets:
        # Popped, because a block keeps its arrays' old memory alive.
        noun, block = batch.popleft()
        if block.move(segment, offset, segment.expect_copy(offset, block.address, block.size)):
            tally.moved[noun] += len(block.members)
            tally.moved_bytes += block.size
        else:
            stretch.left[noun, Obstacle.BUSY] += len(block.members)
    segment.page_out()
