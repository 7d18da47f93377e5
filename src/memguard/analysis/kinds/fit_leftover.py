"""Earlier models, trainers or graphs survive into later fits."""

from __future__ import annotations

from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.records import Kind

KIND = Kind.FIT_LEFTOVER
_HOLD_A_MODEL = (".Trainer", ".History")


def fits(cause: Cause) -> bool:
    return cause.keeps_earlier_models or (cause.spans_fits and cause.row is Row.ORPHANS)


def evidence(cause: Cause) -> str:
    if cause.orphans:
        return phrases.orphans(cause)
    what = "in models, optimizers or graphs of earlier fits, which this variable holds"
    if is_gradient_registry(cause):
        what = "in graphs of earlier fits, which TensorFlow's gradient registry holds"
    return phrases.with_duration(what, cause)


def remedy(cause: Cause) -> str:
    if cause.orphans:
        return phrases.FRESH_PROCESS
    if is_gradient_registry(cause):
        return (
            "clear_session() leaves the registry full: capture no tensor in a tf.custom_gradient "
            f"closure and use TensorFlow 2.22 or later, or {phrases.FRESH_PROCESS}"
        )
    held = [name for name in _HOLD_A_MODEL if any(c.endswith(name) for c in cause.usage.classes)]
    kept = " or ".join(["model", *(name[1:] for name in held)])
    advice = f"keep each fit's scores or checkpoint path, not its {kept}"
    return phrases.after_the_field(cause, advice)


def is_gradient_registry(cause: Cause) -> bool:
    return phrases.passes_through(cause, "_gradient_registry")
