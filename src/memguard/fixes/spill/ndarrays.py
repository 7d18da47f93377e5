"""The private parts of NumPy that spilling needs: an array's fields, and its memory handler.

A spilled array is the same object and still owns its data. Its handler (NEP 49) gives the file's
pages back as it dies, and brings the values back into memory if it is resized.
"""

from __future__ import annotations

import array
import ctypes
from bisect import bisect_left
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_size_t, c_void_p, py_object, pythonapi
from functools import partial
from typing import Any

from memguard.interpreter.atomic import Change, Check, expect

_OWNDATA = 0x4
_CAPSULE_NAME = b"mem_handler"

_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", pythonapi))
_is_capsule = PYFUNCTYPE(c_int, c_void_p, c_char_p)(("PyCapsule_IsValid", pythonapi))
_in_capsule = PYFUNCTYPE(c_void_p, c_void_p, c_char_p)(("PyCapsule_GetPointer", pythonapi))
_hold = PYFUNCTYPE(None, c_void_p)(("Py_IncRef", pythonapi))
_let_go = PYFUNCTYPE(None, c_void_p)(("Py_DecRef", pythonapi))

_Malloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Realloc = PYFUNCTYPE(c_void_p, py_object, c_void_p, c_size_t)


class _Fields(ctypes.Structure):
    """``PyArrayObject_fields``."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("data", c_size_t),
        ("dimension_count", c_int),
        *((name, c_size_t) for name in ("dimensions", "strides", "base", "dtype")),
        ("flags", c_int),
        *((name, c_size_t) for name in ("weak_references", "buffer_info", "handler")),
    )


class _Handler(ctypes.Structure):
    """``PyDataMem_Handler``, in version 1."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


def is_supported(numpy: Any) -> bool:
    """Whether an array of this NumPy is laid out as expected."""
    if numpy.ndarray.__basicsize__ != ctypes.sizeof(_Fields):
        return False
    probe = numpy.empty(1)
    fields = _fields(probe)
    return bool(
        (fields.data, fields.dtype, fields.flags)
        == (probe.__array_interface__["data"][0], id(probe.dtype), probe.flags.num)
        and _is_capsule(fields.handler, _CAPSULE_NAME)
        and _handler_in(fields.handler).version == 1
    )


def address(value: Any) -> int:
    return int(_fields(value).data)


def has_handler(value: Any) -> bool:
    """An extension may claim that an array owns memory which NumPy did not allocate."""
    return bool(_fields(value).handler)


def expect_address(value: Any, expected: int) -> Check:
    return expect(expected, "data", partial(getattr, _fields(value)))


def shift(value: Any, distance: int) -> Change:
    return partial(setattr, _fields(value), "data", address(value) + distance)


class Loan:
    """The handler of the arrays in one segment. Each of them holds a reference to it."""

    def __init__(self, numpy: Any, memory: object) -> None:
        self._numpy, self._memory = numpy, memory
        self._callbacks = _REFUSE, _RESIZE  # they must outlast this module at exit
        self._starts, self._sizes, self._owners = (array.array("Q") for _ in range(3))
        refuse, resize, free = (ctypes.cast(f, c_void_p) for f in (_REFUSE, _RESIZE, _let_go))
        # Freeing is native, since an array may die while an exception is on its way.
        self._handler = _Handler(b"memguard", 1, id(self), refuse, refuse, resize, free)
        self._capsule = _new_capsule(ctypes.addressof(self._handler), _CAPSULE_NAME, None)

    def take_over(self, owner: Any, start: int) -> list[Change]:
        """For an array whose data is to be at ``start``. Call it in order of address.

        The old memory goes to an heir, which the changes keep alive, and dies with it.
        """
        self._starts.append(start)
        self._sizes.append(owner.nbytes)
        self._owners.append(id(owner))
        heir = self._numpy.ndarray(owner.nbytes, "u1", b"\0", strides=(0,))
        old, heirs = _fields(owner), _fields(heir)
        return [
            partial(id, heir),
            partial(setattr, heirs, "data", old.data),
            partial(setattr, heirs, "handler", old.handler),
            partial(setattr, heirs, "flags", heirs.flags | _OWNDATA),
            partial(_hold, id(self)),
            partial(_hold, id(self._capsule)),
            partial(setattr, old, "handler", id(self._capsule)),
        ]

    def resize(self, start: int, size: int) -> int | None:
        """Hand the array at ``start`` back to NumPy's own handler, with a copy of its values."""
        number = bisect_left(self._starts, start)
        probe = self._numpy.empty(1)
        capsule = _fields(probe).handler
        usual = _handler_in(capsule)
        if copy := _Malloc(usual.malloc)(usual.context, size):
            ctypes.memmove(copy, start, min(size, self._sizes[number]))
            _hold(capsule)
            _Fields.from_address(self._owners[number]).handler = capsule
            _let_go(id(self._capsule))
            _let_go(id(self))
        return int(copy) if copy else None


_REFUSE = _Malloc(lambda *_: None)  # NumPy allocates through the current handler, never an array's
_RESIZE = _Realloc(Loan.resize)


def _fields(value: Any) -> _Fields:
    return _Fields.from_address(id(value))


def _handler_in(capsule: int) -> _Handler:
    return _Handler.from_address(_in_capsule(capsule, _CAPSULE_NAME))
