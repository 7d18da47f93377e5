"""Standing in for a method of one object for a while. The program may have patched it too."""

from __future__ import annotations

from collections.abc import Callable

from memguard.interpreter.introspect import instance_dict

_HIDDEN = "_memguard_hides"  # the object's own attribute, or None for its class's


def put(obj: object, name: str, stand_in: Callable[..., object]) -> None:
    """In place of any earlier one."""
    withdraw(obj, name)
    setattr(stand_in, _HIDDEN, instance_dict(obj).get(name))
    instance_dict(obj)[name] = stand_in


def withdraw(obj: object, name: str) -> None:
    attributes = instance_dict(obj)
    if _HIDDEN in (marks := instance_dict(attributes.get(name))):
        if marks[_HIDDEN] is None:
            del attributes[name]
        else:
            attributes[name] = marks[_HIDDEN]
