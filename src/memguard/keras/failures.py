"""Hearing of an exception in a step, for which Keras calls no hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from memguard.integrations import stand_ins
from memguard.interpreter.introspect import instance_dict


def report_failures(model: Any, name: str, tell: Callable[[BaseException], None]) -> None:
    """Pass on what the step function ``name`` raises, until its stand-in is withdrawn.

    ``tell`` is a bound method, and is held weakly. ``tf_keras`` has objects for step functions,
    whose attributes others read, so those stay as they are.
    """
    stand_ins.withdraw(model, name)
    step_function = instance_dict(model).get(name)
    if type(step_function) is not FunctionType:
        return
    listener = weakref.WeakMethod(tell)

    @wraps(step_function, updated=())
    def reporting(*args: Any, **kwargs: Any) -> Any:
        try:
            return step_function(*args, **kwargs)
        except Exception as error:
            # Keras learns that the data has run out from these two.
            is_end = type(error).__name__ in ("StopIteration", "OutOfRangeError")
            if not is_end and (tell := listener()):
                tell(error)
            raise

    stand_ins.put(model, name, reporting)
