"""Wording that several kinds share."""

from __future__ import annotations

from memguard.analysis.evidence import Cause
from memguard.analysis.kinds import by_field
from memguard.records import Phase, paths
from memguard.records.units import counted

FRESH_PROCESS = "run each fit in a process of its own"
PERSISTENT_TAPE = "a persistent tape keeps all that it records: make a new one for each step"
CYCLE = "itertools.cycle keeps every item: use `while True: yield from loader` in its place"
STREAM = "do not hold it all at once: load each item as it is needed, or write it out as it is made"

_FOR_CLASS = {
    "tensorflow.GradientTape": PERSISTENT_TAPE,
    "itertools.cycle": CYCLE,
    "torch.PruningContainer": (
        "each round of pruning keeps its own mask: call prune.remove(module, name) after a round"
    ),
    "torch._KinetoProfile": "the profiler keeps all that it records: stop it after a few steps",
}
# By the class of the library's object whose attribute the holder is.
FOR_OWNER = {
    "EvalLoopContainer": (
        "the Trainer keeps every logit for compute_metrics: pass preprocess_logits_for_metrics "
        "to keep only what that needs, such as logits.argmax(-1), or set batch_eval_metrics=True"
    ),
    "_PredictionLoop": "pass return_predictions=False, and write each batch out as it comes",
}


def contents(cause: Cause) -> str:
    """``in 56 tensors, rising for 6 epochs``."""
    tensors, entries = cause.total("tensors"), cause.total("entries")
    # A figure has dozens of small arrays, and its memory is in none of them.
    is_elsewhere = not cause.has_graph and not all(holding.sized for holding in cause.holdings)
    if tensors and not (entries and is_elsewhere):
        return with_duration(f"in {counted(tensors, tensor_noun(cause))}", cause)
    return with_duration(f"in {counted(entries, 'entry')}" if entries else "", cause)


def tensor_noun(cause: Cause) -> str:
    return "array" if cause.usage.has_only_arrays else "tensor"


def is_mostly_data(cause: Cause) -> bool:
    """Whether kept tensors outweigh their graphs, so that detaching them would free little."""
    own = cause.total("size") - cause.total("graph_size")
    return cause.grows and 2 * own > cause.retained


def orphans(cause: Cause, held_by: str = "native code holds") -> str:
    tensors = counted(cause.orphans.tensors if cause.orphans else 0, "tensor")
    return with_duration(f"around {tensors} that only {held_by}", cause)


def with_duration(what: str, cause: Cause) -> str:
    if not cause.grows:
        return what
    length = max(1, round(cause.trend.length / cause.trend.window.per_unit))
    duration = f"rising for {counted(length, cause.trend.window.unit)}"
    return f"{what}, {duration}" if what else f"and {duration}"


def passes_through(cause: Cause, *names: str) -> bool:
    return any(name in step for route in cause.routes for step in route for name in names)


def is_optimizer_state(cause: Cause) -> bool:
    """Whether it is the table in which a torch optimizer keeps state by parameter."""
    # The classes are also those below the holder, where an optimizer counts among ``models``.
    is_in_optimizer = "torch.Optimizer" in cause.usage.classes and not cause.total("models")
    return is_in_optimizer and all(
        holding.route[-1] == ".state" and holding.type_name == "defaultdict"
        for holding in cause.holdings
    )


def is_backlog(cause: Cause) -> bool:
    return bool(cause.holdings) and cause.largest.waits


def known_remedy(cause: Cause) -> str | None:
    """For a library's object that is known to keep what it is given."""
    known = (words for cls, words in _FOR_CLASS.items() if cls in cause.usage.classes)
    return next(known, FOR_OWNER.get(cause.largest.owner) if cause.holdings else None)


def after_the_field(cause: Cause, remedy: str) -> str:
    """For advice that suits a record's large field as it does a whole entry."""
    claim = by_field.claim(cause.largest, cause.usage) if cause.holdings else None
    return f"{claim}: {remedy}" if claim else remedy


def view_remedy(*, is_array: bool) -> str:
    copy, noun = ("copy", "array") if is_array else ("clone", "tensor")
    return f"store a .{copy}() of the slice: a view keeps its whole {noun} alive"


def holder_remedy(cause: Cause, when: str) -> str:
    """What to change for a container that is never emptied."""
    type_name = cause.holdings[0].type_name
    if known := known_remedy(cause):
        return known
    if is_backlog(cause):
        return (
            "the producer outruns the consumer, and these wait to be used: give the queue a "
            "maxsize, or hand the pool only a few tasks ahead"
        )
    if is_optimizer_state(cause):
        return (
            "the optimizer keeps the state of each parameter that it has ever updated: as you "
            "replace one, call the optimizer's state.pop(old, None), or change the old one in place"
        )
    if "torch.Optimizer" in cause.usage.classes and all(".state" in r[:-1] for r in cause.routes):
        return "the optimizer may need these, so do not clear them: bound how many it keeps"
    if passes_through(cause, "Gcf"):
        return "call plt.close(figure) once each figure is saved or logged"
    if any(route[-1].endswith("_hooks") for route in cause.routes):  # and not what one keeps
        return "register the hook once, or call remove() on the handle that registering returns"
    if type_name in ("ModuleList", "ModuleDict", "Sequential"):
        return "modules are added without end: reuse one, or merge and remove the old ones"
    if type_name == "_lru_cache_wrapper":
        return "give the cache a maxsize, or call its cache_clear()"
    if cause.holdings[0].metric:
        return f"call the metric's reset() {when}, or log the metric object itself"
    if in_a_field := by_field.for_data(cause.largest, cause.usage):
        return in_a_field
    if any(holding.views for holding in cause.holdings):
        return view_remedy(is_array=cause.usage.has_only_arrays)
    if passes_through(cause, paths.DEFAULT):
        return "a default argument is made once and shared by all calls; default to None"
    if cause.phase is Phase.OUTSIDE:
        return STREAM
    if not cause.total("entries"):
        return f"keep a bounded part of it, or reset it {when}"
    if cause.largest.linked and cause.total("count") > cause.total("containers"):
        return "each of these keeps others alive: cut the links to those that you no longer need"
    nouns = (noun for noun in ("list", "dict", "deque", "set") if noun in type_name.lower())
    return f"clear the {next(nouns, 'container')} {when}, or bound its size"
