"""From a native call stack to the function that allocated, and the library that it is in."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memguard.measure.native.capture import Frame

_UNKNOWN = "<unknown>"
_PLUMBING = re.compile(r"operator|std::|__gnu_cxx::|_*(libc_)?(m|c|re)alloc$|_*mmap")
_INTERPRETER = re.compile(r"_?Py|ffi_call")
_TEMPLATE = re.compile(r"<[^<>]*>")
# These are linked into a framework's own file, whose name would say less.
_BY_NAMESPACE = {
    **dict.fromkeys(("dnnl", "Xbyak", "ideep"), "oneDNN"),
    **dict.fromkeys(("c10", "at", "torch"), "torch"),
    **dict.fromkeys(("tensorflow", "tsl"), "TensorFlow"),
    "xla": "XLA",
    "cv": "OpenCV",
    "arrow": "Arrow",
}


def allocator_of(stack: Sequence[Frame]) -> tuple[str, str]:
    """The function and its library, each empty if the symbols do not tell."""
    for frame in stack:
        name = _plain(frame.function)
        if _INTERPRETER.match(name):
            break
        if name and frame.function != _UNKNOWN and not _PLUMBING.match(name):
            namespace, is_nested, _ = name.partition("::")
            library = _BY_NAMESPACE.get(namespace, "") if is_nested else _exporter_of(name)
            return name, library or os.path.basename(frame.file.replace(_UNKNOWN, ""))
    return "", ""


def _plain(function: str) -> str:
    """Without its result, parameters and template arguments, or glibc's inner prefix."""
    function = function.replace("(anonymous namespace)::", "")
    while _TEMPLATE.search(function):
        function = _TEMPLATE.sub("", function)
    function = function.partition("(")[0]
    if function.startswith("operator"):
        return function
    return re.sub(r"^__GI_+", "", function.rpartition(" ")[2])


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _exporter_of(function: str) -> str:
    """memray gives no file for a library without debug information, so ask those loaded."""
    with suppress(OSError, AttributeError, ValueError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for path in dict.fromkeys(re.findall(r" r-xp .*? (/.*\.so[.\d]*)$", maps, re.MULTILINE)):
            with suppress(OSError, AttributeError):
                symbol, info = ctypes.CDLL(path, os.RTLD_NOLOAD)[function], _SymbolInfo()
                if ctypes.CDLL(None).dladdr(symbol, ctypes.byref(info)):
                    return os.path.basename(os.fsdecode(info.file))
    return ""
