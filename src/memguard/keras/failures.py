"""Hearing of an exception in a step, for which Keras calls no hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from memguard.interpreter.introspect import instance_dict

_MARK = "_memguard_unwrapped"


def report_failures(model: Any, name: str, tell: Callable[[BaseException], None]) -> None:
    """Pass on what the step function ``name`` raises, until ``restore``.

    ``tell`` is a bound method, and is held weakly. ``tf_keras`` has objects for step functions,
    whose attributes others read, so those stay as they are.
    """
    restore(model, name)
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

    setattr(reporting, _MARK, step_function)
    instance_dict(model)[name] = reporting


def restore(model: Any, name: str) -> None:
    attributes = instance_dict(model)
    if original := instance_dict(attributes.get(name)).get(_MARK):
        attributes[name] = original
