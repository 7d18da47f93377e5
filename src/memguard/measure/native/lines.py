"""From the allocations that survived a trace to the lines of the program behind them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from memguard.measure.native.capture import Frame, Stack
from memguard.measure.user_code import is_our_file, is_user_file, user_frames

Place = tuple[str, int]


@dataclass(frozen=True)
class Line:
    frame: Frame | None  # None: a thread that runs no Python
    is_the_programs: bool
    gain: int
    native: list[Frame]


def callers(thread: int) -> set[Place]:
    """The lines that are running during a hook, such as the call of ``fit``. They say nothing."""
    return {(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames(thread)}


def gaining_lines(
    stacks: Iterable[Stack], baseline: Iterable[Stack], outer: Collection[Place], *, mappings: bool
) -> list[Line]:
    """``baseline`` is one step's survivors, such as its gradients, which the next step replaces."""
    replaced, lines = _by_line(baseline, outer, mappings), []
    for frame, group in _by_line(stacks, outer, mappings).items():
        gain = sum(s.size for s in group) - sum(s.size for s in replaced.get(frame, ()))
        if gain > 0:
            is_own = frame is not None and is_user_file(frame.file)
            lines.append(Line(frame, is_own, gain, max(group, key=lambda s: s.size).native))
    return lines


def _by_line(
    stacks: Iterable[Stack], outer: Collection[Place], mappings: bool
) -> dict[Frame | None, list[Stack]]:
    groups = defaultdict(list)
    for stack in (stack for stack in stacks if stack.is_mapping == mappings):
        frames = stack.python
        depth = next((n for n, f in enumerate(frames) if is_user_file(f.file)), len(frames))
        if not any(is_our_file(frame.file) for frame in frames[:depth]):
            own = [f for f in frames[depth : depth + 1] if (f.file, f.line) not in outer]
            groups[next(iter(own or frames), None)].append(stack)
    return groups
