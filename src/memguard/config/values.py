"""Parsers from a value as people type it to its one normal form.

Each takes text from a file or a Python value, accepts its own output, and raises ``ValueError``
with what it expected. The caller adds the option's name and the value.
"""

from __future__ import annotations

import difflib
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from memguard.records import Kind

SAFE_FIXES = ("collect", "trim", "detach", "spill", "weaken")
FIXES = (*SAFE_FIXES, "drop", "clear_session")
FIX_LEVELS = {"off": (), "safe": SAFE_FIXES, "aggressive": FIXES}

_YES = ("true", "yes", "on", "y", "1")
_NO = ("false", "no", "off", "n", "0")
_NOTHING = ("none", "null", "")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"  # pasted from a document; YAML leaves them in
_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_KINDS = tuple(kind.value for kind in Kind)

_QUANTITY = re.compile(r"([+-]?(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*([a-z%]*)")
_BYTES_PER_UNIT = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("", 1000), ("ib", 1024), ("i", 1024))
}
_USUAL_UNITS = ("KB", "MB", "GB", "TB", "KiB", "MiB", "GiB", "TiB")
_LARGEST = 2**63
_SMALLEST_LIMIT = 10**6  # anything less is a number of GB or MB that lacks its unit


def expected(choices: Collection[str], typed: str) -> str:
    """The valid choices, and the nearest of them if ``typed`` looks like a misspelling."""
    *others, last = choices
    return f"expected {', '.join(others)} or {last}{suggestion(choices, typed)}"


def suggestion(choices: Iterable[str], typed: str) -> str:
    by_spelling = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(typed.lower(), by_spelling, n=1)
    return f". Did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""


def choice(value: object, *, among: Collection[str]) -> str:
    word = _word(value)
    if word not in among:
        raise ValueError(expected(among, word))
    return word


def switch(value: object) -> bool:
    word = _word(value)
    if word not in _YES + _NO:
        raise ValueError(expected(("true", "false"), word))
    return word in _YES


def fix(value: object) -> str | tuple[str, ...]:
    word = _word(value)
    if word in _NO + _NOTHING:
        return "off"
    if word in FIX_LEVELS:
        return word
    typed = [word] if word in _YES else _strings(value)
    names = [name.lower().replace("-", "_") for name in typed]
    for name in names:
        if name not in FIXES:
            raise ValueError(
                f"expected off, safe or aggressive, or else a list from {', '.join(FIXES)}"
                + ("" if name in FIX_LEVELS else suggestion([*FIX_LEVELS, *FIXES], name))
            )
    return tuple(name for name in FIXES if name in names) or "off"


def patterns(value: object) -> tuple[str, ...]:
    found = _strings(value)
    for pattern in found:
        if _is_hyphenated(pattern):
            raise ValueError(f"{pattern!r} is not a holder pattern such as model.outputs")
    return found


def patterns_or_kinds(value: object) -> tuple[str, ...]:
    return tuple(
        choice(text, among=_KINDS) if _is_hyphenated(text) or text.lower() in _KINDS else text
        for text in _strings(value)
    )


def patience(value: object) -> int:
    wanted = "expected a whole number, 2 or more"
    number, unit = _quantity(value, wanted)
    if unit or number < 2 or number != int(number):
        raise ValueError(wanted)
    return int(number)


def size(value: object) -> int:
    wanted = "expected a size such as 512MB, 1.5 GiB or 1e6"
    number, unit = _quantity(value, wanted)
    if unit not in _BYTES_PER_UNIT:
        raise ValueError(wanted + suggestion(_USUAL_UNITS, unit))
    return round(number * _BYTES_PER_UNIT[unit])


def memory_limit(value: object) -> int | str:
    word = _word(value)
    if word in ("auto", *_NOTHING):
        return "auto"
    if word.isalpha():
        raise ValueError(f"expected auto or a size such as 16 GiB{suggestion(['auto'], word)}")
    limit = size(value)
    if limit < _SMALLEST_LIMIT:
        raise ValueError("expected 1 MB or more; a bare number is bytes, so give a unit: 16 GiB")
    return limit


def share(value: object) -> float:
    wanted = "expected a share above 0 and up to 100%, such as 1% or 0.01"
    if _word(value) == "1":
        raise ValueError("this could mean 1% or 100%; write one of those")
    number, unit = _quantity(value, wanted)
    fraction = float(number / 100 if unit == "%" else number)
    if unit not in ("", "%") or not 0 < fraction <= 1:
        raise ValueError(wanted)
    return fraction


def folder(value: object) -> str | Path:
    word = _word(value)
    if word == "auto":
        return word
    if not isinstance(value, str | os.PathLike) or word in _YES + _NO + _NOTHING:
        raise ValueError("expected auto or the path of a folder")
    path = os.path.expanduser(value)
    if re.search(r"[\x00-\x1f]", path):
        raise ValueError("it holds a control character; write a Windows path in single quotes")
    return Path(path)


def optional_folder(value: object) -> str | Path | None:
    return None if _word(value) in _NO + _NOTHING else folder(value)


def _word(value: object) -> str:
    """A single value as lower-case text. Anything else gives a word that no parser accepts."""
    if value is None or isinstance(value, str | numbers.Real):
        return str(value).strip().lower()
    return "?"


def _quantity(value: object, wanted: str) -> tuple[Decimal, str]:
    word = _word(value)
    if "," in word:
        raise ValueError(f"{wanted}, with no comma: it could mark decimals or thousands")
    match = _QUANTITY.fullmatch(word)
    if match is None or not 0 <= Decimal(match[1]) < _LARGEST:
        raise ValueError(wanted)
    return Decimal(match[1]), match[2]


def _strings(value: object) -> tuple[str, ...]:
    """A list of strings, from a list, from nothing, or from one string."""
    word = _word(value)
    if word in ("false", "off", *_NOTHING):
        return ()
    if isinstance(value, str) and word not in ("true", "on", "yes"):
        value = _items(value)
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        items = [item for item in value if item is not None]
        if all(isinstance(item, str) for item in items):
            return tuple(text for item in items if (text := item.strip().strip(_CURLY_QUOTES)))
    raise ValueError("expected a name or a list of names")


def _items(text: str) -> list[str]:
    """A list as it is typed in YAML, JSON or Python, or with no brackets or quotes at all."""
    text = text.strip()
    # Braces with no quotes belong to a holder, as in ``{first,second}``.
    is_enclosed = text.startswith(("[", "(")) or re.match(r"{\s*['\"]", text)
    if is_enclosed and [at for at, _ in _outside_brackets(text)] == [len(text) - 1]:
        text = text[1:-1]
    commas = [at for at, piece in _outside_brackets(text) if piece == ","]
    return [unquoted(text[a + 1 : b].strip()) for a, b in pairwise([-1, *commas, len(text)])]


def _outside_brackets(text: str) -> list[tuple[int, str]]:
    """Commas inside brackets belong to a holder, as in ``net.{running_mean,running_var}``."""
    pieces, depth = [], 0
    for piece in re.finditer(f"{_QUOTED}|.", text, re.DOTALL):
        depth += (piece[0] in "([{<") - (piece[0] in ")]}>")
        if depth == 0:
            pieces.append((piece.start(), piece[0]))
    if depth:
        raise ValueError("its brackets do not match; in a shell, put quotes around a list")
    return pieces


def unquoted(text: str) -> str:
    """A backslash stays, as in a Windows path, unless it escapes a quote."""
    return re.sub(r"\\(['\"])", r"\1", text[1:-1]) if re.fullmatch(_QUOTED, text) else text


def _is_hyphenated(text: str) -> bool:
    """Words joined by hyphens are how a kind is spelt, and are never a Python path."""
    return re.fullmatch(r"\w+(-\w+)+", text) is not None
