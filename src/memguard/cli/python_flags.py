"""Python's own flags, which the script gets as it would without memguard."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence

_FLAG = re.compile(r"-(?=.)([bBdEiIOPqRsSuvx]*)(?:([WXm])(.*))?", re.DOTALL)
_LONG_FLAG = "--check-hash-based-pycs"
_ISOLATING = ("-E", "-I", "-P", "-s", "-S")


def split_flags(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags that lead the arguments, one letter to a word, and the rest."""
    flags: list[str] = []
    rest = list(arguments)
    while rest:
        if rest[0] == _LONG_FLAG:
            flags, rest = flags + rest[:2], rest[2:]
            continue
        if not (match := _FLAG.fullmatch(rest[0])):
            break
        switches, letter, value = match.groups()
        flags += [f"-{switch}" for switch in switches]
        if letter == "m":
            return flags, [f"-m{value}", *rest[1:]]
        del rest[0]
        if letter:
            flags += [f"-{letter}", value or (rest.pop(0) if rest else "")]
    return flags, rest


def own_flags() -> list[str]:
    """Those of this process. A script's first line may isolate it, which is not the user's wish."""
    flags, rest = split_flags(sys.orig_argv[1:])
    is_typed = bool(rest) and rest[0].startswith("-m")
    return [flag for flag in flags if is_typed or flag not in _ISOLATING]


def allowing_startup(
    flags: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Gets the effect of ``-E`` and ``-I`` without ignoring memguard's ``PYTHONPATH``."""
    kept = [flag for flag in flags if flag not in ("-E", "-I")]
    if len(kept) == len(flags):
        return kept, dict(environment)
    if "-I" in flags:
        kept += ["-s", "-P"] if sys.version_info >= (3, 11) else ["-s"]
    return kept, {n: value for n, value in environment.items() if not n.startswith("PYTHON")}
