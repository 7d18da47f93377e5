"""Bytes in use grow, and no Python object holds them."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Source
from memguard.analysis.kinds import phrases
from memguard.records import Kind
from memguard.units import counted

KIND = Kind.NATIVE_GROWTH


def fits(cause: Cause) -> bool:
    return cause.source in (Source.NATIVE, Source.ORPHANS)


def evidence(cause: Cause) -> str:
    if cause.orphans:
        return phrases.orphans(cause)
    looked = "the model, optimizers, callbacks, data, your frames and your modules"
    if cause.searched:
        looked += f", all other modules and the garbage ({counted(cause.searched, 'object')})"
    if cause.gaps:
        looked += f"; to keep its pauses short, the search read {' and '.join(cause.gaps)}"
    elif not cause.searched:
        looked += "; there was no room or no time yet to search other modules and the garbage"
    what = phrases.with_duration("in native code", cause)
    return "; ".join(filter(None, (what, f"looked in {looked}", cause.layer_note)))


def remedy(cause: Cause) -> str:
    if cause.layer:
        return "this layer leaks on its own: replace it, or change its library's version"
    if cause.unit == "fit":
        return (
            "a native cache keeps compiled code for each model: reuse one model, call "
            f"clear_session() between Keras fits, or {phrases.FRESH_PROCESS}"
        )
    return (
        "if input shapes vary, pad to a few sizes, since kernels are cached for each; "
        f"if nothing frees it, {phrases.FRESH_PROCESS}"
    )
