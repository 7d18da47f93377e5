"""The calls that led to an allocation: the user's own line, and what a library was doing for it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from memguard.interpreter.introspect import class_names
from memguard.measure.source.statement import collects_at, may_go_on, names_at
from memguard.measure.user_code import is_our_file, is_user_file
from memguard.records.scene import Activity, Statement

# What libraries call the functions that do these things, and the models the methods.
_FUNCTIONS = {
    Activity.BACKWARD: ("backward", "_engine_run_backward", "gradient"),
    Activity.COPYING: ("deepcopy", "load_state_dict", "get_weights"),
    Activity.LOADING: ("load", "loads", "load_file", "load_model", "load_weights"),
    Activity.SAVING: ("save", "dump", "dumps", "save_file", "save_weights", "save_checkpoint"),
}
_METHODS = {
    Activity.BUILDING: ("__init__", "build", "_apply", "from_pretrained"),
    Activity.FORWARD: ("forward", "call", "training_step", "validation_step", "test_step"),
}


class Call(NamedTuple):
    frame: FrameType
    line: int

    @property
    def path(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def function(self) -> str:
        return self.frame.f_code.co_name

    @property
    def is_users(self) -> bool:
        return is_user_file(self.path)


def calls_of(error: BaseException) -> list[Call]:
    """Outermost first. The traceback ends at the frame that has caught the error for now."""
    unwound = list(traceback.walk_tb(error.__traceback__))
    return _from(unwound[0][0].f_back if unwound else None) + _not_ours(unwound)


def calls_on(thread: int) -> list[Call]:
    return _from(sys._current_frames().get(thread))


def statement_of(calls: Sequence[Call]) -> Statement:
    """The user's innermost. A comprehension is a part of the function around it."""
    own = [call for call in calls if call.is_users]
    if not own:
        return Statement()
    named = [call.function for call in own if call.function.isidentifier()]
    collecting = (call.location for call in reversed(own) if collects_at(call.path, call.line))
    reads, binds = names_at(own[-1].path, own[-1].line)
    function = named[-1] if named else None
    return Statement(own[-1].location, function, reads, binds, next(collecting, None))


def activity_of(calls: Sequence[Call], in_models: set[int], in_optimizers: set[int]) -> Activity:
    """The sets give the positions of the calls that are methods of such objects."""
    if any(calls[n].function in _METHODS[Activity.BUILDING] for n in in_models):
        return Activity.BUILDING
    for position, call in reversed(list(enumerate(calls))):
        known = _METHODS if position in in_models else {}
        known = known if call.is_users else _FUNCTIONS | known
        if found := next((each for each, names in known.items() if call.function in names), None):
            return found
        if position in in_optimizers and call.function != "zero_grad":
            return Activity.UPDATE
    return Activity.STEP if in_models else Activity.OTHER


def may_be_caught(error: BaseException) -> bool:
    """By the user's own ``except``, or by a library that calls their function until it fits."""
    calls = _from(error.__traceback__ and error.__traceback__.tb_frame)
    own = [position for position, call in enumerate(calls) if call.is_users]
    classes = class_names(type(error))
    return any(
        may_go_on(call.path, call.line, classes, only_to_retry=not call.is_users)
        for call in (calls[own[0] : own[-1] + 1] if own else ())
    )


def _from(frame: FrameType | None) -> list[Call]:
    return _not_ours(list(traceback.walk_stack(frame)) if frame else [])[::-1]


def _not_ours(places: Sequence[tuple[FrameType, int]]) -> list[Call]:
    return [Call(f, line or 0) for f, line in places if not is_our_file(f.f_code.co_filename)]
