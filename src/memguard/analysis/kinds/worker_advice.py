"""What the surveys of workers amount to, in the words of a finding."""

from __future__ import annotations

from memguard.analysis.thresholds import explains
from memguard.records.observations import Pointer
from memguard.records.surveys import Survey, Variable
from memguard.records.units import format_bytes

_COPIES = "in pages that forked workers copy from their parent"

ABANDONED_BATCHES = Pointer(
    evidence="in prefetched batches that ended workers have left as files in /dev/shm",
    remedy="read each pass to its end, or go back to "
    'torch.multiprocessing.set_sharing_strategy("file_descriptor"), which leaves no files',
)


def pointer_for(survey: Survey) -> Pointer | None:
    """None if no variable accounts for the worker's growth."""
    grown, inherited = survey.grown, survey.inherited
    if grown and explains(grown.gain, survey.gain):
        return _to_growing(grown)
    if inherited and explains(inherited.size, survey.copied):
        return _to_copied(inherited)
    # Beside pages that are copied for no reason in sight, it may still be all that is allocated.
    if grown and survey.allocated > 0 and explains(grown.gain, survey.allocated):
        return _to_growing(grown)
    if grown and grown.gains_opaque:
        return _to_growing(grown, "in native objects in loader workers")
    return None


def pointer_for_unnamed(survey: Survey) -> Pointer:
    if survey.copied > survey.allocated:
        return Pointer(
            evidence=f"{_COPIES} (copy-on-write), though the dataset has no large container",
            remedy='start the workers with multiprocessing_context="spawn", which shares no '
            "pages, or set persistent_workers=False, which frees the copies after each epoch",
        )
    evidence = "in loader workers, where no variable of the dataset or the program explains it"
    if survey.grown and survey.grown.gains_entries:
        evidence += f" (though {survey.grown.path} gains entries that look small)"
    return Pointer(
        evidence=evidence,
        remedy="run with num_workers=0, so that memguard can search libraries and native code "
        "too; persistent_workers=False frees it after each epoch",
    )


def pointer_for_children(first: int, now: int) -> Pointer:
    return Pointer(
        evidence=f"in child processes, whose number has gone from {first:,} to {now:,}",
        remedy="end and join each process, pool or loader before you start the next, or start "
        "one and reuse it",
    )


def _to_growing(variable: Variable, evidence: str = "in loader workers") -> Pointer:
    remedy = "bound its size, or stop storing into it: each worker fills a copy of its own"
    if variable.capacity is not None:
        remedy = f"each worker keeps up to {variable.capacity:,} entries of its own: lower that"
    elif variable.is_indexed:
        remedy = (
            "each worker comes to cache every sample: fill the cache once, as an array, before "
            "the workers start, or bound its size"
        )
    return Pointer(variable.path, variable.location, variable.function, evidence, remedy)


def _to_copied(variable: Variable) -> Pointer:
    return Pointer(
        variable.path,
        variable.location,
        variable.function,
        f"{_COPIES} (copy-on-write) as they read its Python objects",
        "keep it in a NumPy array of numbers or fixed-width strings, a tensor or an Arrow table: "
        "reading a Python object writes to its page, so each worker comes to copy all "
        f"{format_bytes(variable.size)}",
    )
