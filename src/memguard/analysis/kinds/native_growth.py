"""Bytes in use grow, and no walk finds a holder."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import Kind
from memguard.records.units import counted

KIND = Kind.NATIVE_GROWTH


def fits(cause: Cause) -> bool:
    return cause.row in (Row.UNEXPLAINED, Row.ORPHANS, Row.OUTSIDE)


def evidence(cause: Cause) -> str:
    if cause.row is Row.OUTSIDE:
        return phrases.with_duration(
            "outside the framework's allocator, by the driver's count", cause
        )
    seen = cause.pointer.evidence if cause.pointer else ""
    if cause.orphans:
        return "; ".join(filter(None, (phrases.orphans(cause), seen)))
    looked = "the model, optimizers, callbacks, data, your frames and your modules"
    if cause.searched:
        looked += f", all other modules and the garbage ({counted(cause.searched, 'object')})"
    if cause.gaps:
        looked += f"; to keep its pauses short, the search read {' and '.join(cause.gaps)}"
    elif not cause.searched:
        looked += "; other modules and the garbage have not been searched"
    what = phrases.with_duration("with no holder found", cause)
    return "; ".join(filter(None, (what, seen, f"looked in {looked}", cause.layer_note)))


def remedy(cause: Cause) -> str:
    if cause.row is Row.OUTSIDE:
        return (
            "no tensor holds it: look for what is made again and again on the device, such as "
            "process groups, streams, CUDA graphs, compiled kernels or another library's arrays"
        )
    if cause.layer:
        return "this layer leaks on its own: replace it, or change its library's version"
    if cause.pointer and cause.pointer.remedy:
        return cause.pointer.remedy
    if cause.spans_fits:
        return (
            f"a library keeps something of each fit: {phrases.FRESH_PROCESS}; or, if each builds "
            "a model, reuse one"
        )
    if cause.orphans:
        return (
            "look at what hands tensors to native code: an extension, a gradient hook, or a "
            "saved-tensor hook that returns its tensor without detaching it"
        )
    where = "no Python object that was searched" if cause.searched else "no variable of yours"
    return (
        f"{where} holds it. If it is a library's cache, look for the call that clears or limits "
        'it; failing that, on_limit="restart" can carry a run past the limit'
    )
