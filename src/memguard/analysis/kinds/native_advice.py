"""What the signs and the trace of native growth amount to, in the words of the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from memguard.analysis import thresholds
from memguard.analysis.kinds import phrases
from memguard.records.observations import Pointer
from memguard.records.units import format_bytes

_PAD = "kernels are cached for each shape: pad to a few sizes"
_FOR_COUNT = {
    "threads": "join each thread, or make one pool and reuse it",
    "child processes": "close each pool or loader, or make one and reuse it",
    "open descriptors": "close each file or socket, and clone() what you keep from loader workers",
}


@dataclass(frozen=True)
class Signs:
    profilers: tuple[str, ...] = ()
    has_persistent_tape: bool = False
    has_endless_cache: bool | None = False  # None: its input has no known length
    cycle: tuple[str, str | None] | None = None  # the location and function of a loop over one
    counts: Mapping[str, Sequence[int]] = field(default_factory=dict)  # at each look
    shapes: Mapping[str, int] = field(default_factory=dict)  # how many each variable has had
    has_session: bool = False  # Keras', with growth from fit to fit


@dataclass(frozen=True)
class Trace:
    """The line behind the allocations that survived, or why there is none."""

    size: int = 0
    location: str | None = None  # in the user's code
    function: str | None = None
    library_line: str = ""  # where no line of the user's leads to it
    allocator: str = ""
    library: str = ""
    failure: str = ""


def pointer_of(signs: Signs, trace: Trace | None) -> Pointer:
    seen = list(_seen(signs, trace))
    location, function = signs.cycle or (None, None)
    if trace:
        seen.append(_traced(trace, has_remedy=bool(seen)))
        if trace.location and not location:
            location, function = trace.location, trace.function
    evidence, remedy = ("; ".join(filter(None, (s[part] for s in seen))) for part in (0, 1))
    return Pointer(None, location, function, evidence, remedy)


def _seen(signs: Signs, trace: Trace | None) -> Iterator[tuple[str, str]]:
    """Each sign, with its remedy."""
    for profiler in signs.profilers:
        yield (
            f"{profiler} is on",
            f"{profiler} keeps all that it records: stop it after a few steps",
        )
    if signs.has_persistent_tape:
        yield "a persistent GradientTape is alive", phrases.PERSISTENT_TAPE
    if signs.has_endless_cache:
        yield "a tf.data cache() follows endless data", "call cache() before repeat(), or remove it"
    elif signs.has_endless_cache is None:
        yield (
            "a tf.data cache() follows data of unknown length",
            "cache() keeps every element until its input ends: remove it if that never comes",
        )
    if signs.cycle:
        yield "the loop runs over itertools.cycle", phrases.CYCLE
    for what, counts in signs.counts.items():
        steps = [after - before for before, after in pairwise(counts)]
        rises, falls = sum(step > 0 for step in steps), sum(step < 0 for step in steps)
        if min(rises - falls, sum(steps)) >= thresholds.TRUST:
            yield f"{what} rose from {counts[0]:,} to {counts[-1]:,}", _FOR_COUNT[what]
    name, shapes = max(signs.shapes.items(), key=lambda pair: pair[1], default=("", 0))
    if shapes >= thresholds.TRUST and _may_be_kernels(trace):
        yield f"{name} had {shapes} shapes in {thresholds.RECENT} steps", _PAD
    if signs.has_session:
        for_new_models = "if each builds a model, reuse one or call clear_session() between them"
        yield "", f"{phrases.FRESH_PROCESS}; or, {for_new_models}"


def _may_be_kernels(trace: Trace | None) -> bool:
    """Shapes vary in many programs whose leak the trace puts down to something else."""
    return not (trace and trace.library) or trace.library in ("oneDNN", "XLA", "TensorFlow")


def _traced(trace: Trace, *, has_remedy: bool) -> tuple[str, str]:
    if trace.failure:
        return f"trace_native gave no line, since {trace.failure}", ""
    maker = " in ".join(filter(None, (trace.allocator, trace.library)))
    place = "at this line" if trace.location else "outside Python's threads"
    if trace.library_line:
        place = f"under {trace.library_line}"
    evidence = f"in a trace, {format_bytes(trace.size)} allocated {place} stayed"
    evidence += f", from {maker}" if maker else ""
    if has_remedy:
        return evidence, ""
    if trace.library == "oneDNN":
        return evidence, "oneDNN caches its kernels: lower ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    if trace.location:
        return evidence, "free or close what this call makes, or make it once and reuse it"
    return evidence, f"try another version of {trace.library or 'that library'}"
