"""The variables of a running function, read without leaving a trace on its frame.

Before Python 3.13, ``frame.f_locals`` stores a snapshot on the frame. That keeps every value alive
after the user rebinds it and rewrites a ``locals()`` dict that the user holds, and clearing it
under a tracer unbinds real variables. So each version gets a reader of its own.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_OPTIMIZED
from operator import attrgetter, methodcaller
from types import CellType, CodeType, FrameType, GeneratorType
from typing import Any

from memguard.interpreter import turns

_LocalsReader = Callable[[FrameType], dict[str, object]]

_CLOSABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_WORD = ctypes.sizeof(ctypes.c_void_p)
# 3.10 keeps the slots in the frame object, whose declared size includes the first of them.
_INLINE_SLOTS = FrameType.__basicsize__ - _WORD
# 3.11 keeps them in an interpreter frame. The pointer to it follows the header and ``f_back``.
_INTERPRETER_FRAME = object.__basicsize__ + _WORD
_CODE_WORD, _FRAME_OBJECT_WORD, _FIRST_SLOT_WORD = 4, 5, 9


def read_locals(frame: FrameType) -> dict[str, object]:
    """A function frame's bound variables by name, closure variables included.

    The frame may belong to another thread. Module and class bodies, whose variables are in an
    ordinary namespace, give ``{}``, as does every frame where ``locals_readable`` is false. From
    Python 3.13, so does a generator's, unless this thread is running it.
    """
    reader = _reader()
    if reader is None or not frame.f_code.co_flags & CO_OPTIMIZED:
        return {}
    return reader(frame)


def read_generator(generator: object, frame_attribute: str) -> dict[str, object]:
    """The same for a generator or coroutine, whose frame ``read_locals`` may have to refuse."""
    if not turns.others_can_wait():  # one of them may be running it
        return {}
    if _reader() is not _read_proxy:
        frame = getattr(generator, frame_attribute)
        return {} if frame is None else read_locals(frame)
    # In one native call, so that no other thread closes it in between.
    proxies = map(attrgetter(f"{frame_attribute}.f_locals"), [generator])
    try:
        return dict(next(map(methodcaller("items"), proxies)))
    except AttributeError:  # it has finished, and has no frame
        return {}


def locals_readable() -> bool:
    """Whether this interpreter's frames are laid out as ``read_locals`` expects."""
    return _reader() is not None


@cache
def _reader() -> _LocalsReader | None:
    version = sys.version_info[:2]
    if sys.implementation.name != "cpython":
        return None
    if version >= (3, 13):
        return _read_proxy
    if version == (3, 12):
        return _read_by_name
    if version == (3, 11):
        return _read_interpreter_frame if _layout_holds(_has_interpreter_frame) else None
    return _read_inline if _layout_holds(_has_inline_slots) else None


def _read_proxy(frame: FrameType) -> dict[str, object]:
    # Closing a generator frees its variables and leaves the frame pointing at them, so reading it
    # crashes the interpreter. Only one that this thread is running cannot have been closed.
    if frame.f_code.co_flags & _CLOSABLE and not _is_on_this_stack(frame):
        return {}
    return dict(frame.f_locals.items())


def _is_on_this_stack(frame: FrameType) -> bool:
    caller: FrameType | None = sys._getframe(1)
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is frame


def _read_by_name(frame: FrameType) -> dict[str, object]:
    variables = {}
    for name in _variable_names(frame.f_code):
        with suppress(NameError):
            variables[name] = _frame_get_var()(id(frame), id(name))
    return variables


@cache
def _frame_get_var() -> Callable[[int, int], object]:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)
    return signature(("PyFrame_GetVar", ctypes.pythonapi))


def _read_interpreter_frame(frame: FrameType) -> dict[str, object]:
    # The interpreter frame moves when its function returns, which another thread's may do at any
    # moment. This pointer overlays the frame's own field, so each lookup follows the current
    # address and takes its reference in one step under the GIL.
    words = ctypes.POINTER(ctypes.py_object).from_address(id(frame) + _INTERPRETER_FRAME)
    code = frame.f_code
    return _read_slots(code, words, enumerate(_variable_names(code), _FIRST_SLOT_WORD))


def _read_inline(frame: FrameType) -> dict[str, object]:
    words = ctypes.cast(id(frame) + _INLINE_SLOTS, ctypes.POINTER(ctypes.py_object))
    code = frame.f_code
    # An argument that a closure captures has two slots here, and the first is empty.
    names = code.co_varnames + code.co_cellvars + code.co_freevars
    return _read_slots(code, words, enumerate(names))


def _read_slots(code: CodeType, words: Any, slots: Iterator[tuple[int, str]]) -> dict[str, object]:
    in_cells = {*code.co_cellvars, *code.co_freevars}
    variables = {}
    for index, name in slots:
        with suppress(ValueError):  # an empty slot or an empty cell
            value = words[index]
            is_cell = name in in_cells and type(value) is CellType
            variables[name] = value.cell_contents if is_cell else value
    return variables


def _variable_names(code: CodeType) -> tuple[str, ...]:
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def _layout_holds(check: Callable[[Any, list[int]], bool]) -> bool:
    """Try a layout on a frame whose variables are known, comparing addresses only."""

    def probe(first: object, second: object) -> Iterator[object]:
        yield first, second

    first, second = object(), object()
    return check(probe(first, second), [id(first), id(second)])


def _has_inline_slots(generator: Any, expected: list[int]) -> bool:
    return _words_at(id(generator.gi_frame) + _INLINE_SLOTS, len(expected)) == expected


def _has_interpreter_frame(generator: Any, expected: list[int]) -> bool:
    frame = generator.gi_frame
    (address,) = _words_at(id(frame) + _INTERPRETER_FRAME, 1)
    # A generator ends in its interpreter frame, so the pointer is proved before it is followed.
    if address + _FIRST_SLOT_WORD * _WORD != id(generator) + GeneratorType.__basicsize__:
        return False
    words = _words_at(address, _FIRST_SLOT_WORD + len(expected))
    return (
        words[_CODE_WORD] == id(frame.f_code)
        and words[_FRAME_OBJECT_WORD] == id(frame)
        and words[_FIRST_SLOT_WORD:] == expected
    )


def _words_at(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))
