"""Telling the names in a program from data that may be a secret, by form alone.

People attach reports to public bugs, and a key, an attribute or a message may hold a token.
Names are made of words and small numbers. Whatever is not stays out of all that memguard writes.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import pairwise, starmap

HIDDEN = "<hidden>"

_LONGEST_NAME = 80
_SHORTEST_WORD = 4  # anything less may be an abbreviation
_LONGEST_WORD = 20
_SEPARATOR = re.compile(r"[_./-]+")
_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_NEVER_IN_A_NAME = re.compile(
    r"""
    [^\w./-]
    | [1-9]\d{3,}[1-9] | \d{9}  # a long number that is not round
    | (?<![a-zA-Z\d]) (?=\d*[a-fA-F]+\d) [a-fA-F\d]{7,} (?![a-zA-Z\d])  # a digest
    | [a-zA-Z]{3}(?:123|19\d\d|20[0-3]\d)  # a word made into a password by what follows it,
    | [a-zA-Z]{2}0[a-z] | [A-Z]3[a-z]{2}  # or by digits in the place of letters
    """,
    re.VERBOSE,
)
# After each letter, those that often follow it in the identifiers of training libraries.
_USUAL_PAIRS = frozenset(
    letters[0] + following
    for letters in """
    abcdgiklmnprstuvxy baeilorsu cacehiklorstuy dadeilorstu eacdefgilmnpqrstuvwx faefilorstu
    gaeghilmnorsu haeiorstu iabcdefglmnoprstvxz jaeosu keilsw ladeilostuy mabeimopsu
    nacdefgiklnopstuv oabcdfgiklmnoprstuvwx paehiloprstuy qu racdegiklmnoprstuvy sacehiklopstuy
    tacdehilmorstuy uabcdefgilmnprst vaeio wadehinor xceipty ymnpst zaeoy
    """.split()  # noqa: SIM905
    for following in letters[1:]
)
# Abbreviations are odd too, so it takes this much oddness, and this much for each character.
_LEAST_ODDNESS = 4
_ODDNESS_PER_CHARACTER = 0.2

_QUOTED_OR_WORD = re.compile(r"""(?<!\w)(['"])(.*?)\1(?!\w)|[^\s'"()\[\]{}<>,;]+""", re.DOTALL)
_PUNCTUATION = ".:?*`"


@lru_cache(maxsize=1024)
def is_name(text: str) -> bool:
    """Whether it reads like ``val_acc_top5`` or ``hiddenStates``, and so may be shown."""
    if len(text) > _LONGEST_NAME or _NEVER_IN_A_NAME.search(text):
        return False
    parts = _SEPARATOR.split(text)
    if any(len(piece) > _LONGEST_WORD for piece in _PIECE.findall(text)):
        return False
    # Each part by itself too, or a long prefix of words would excuse a token.
    return not (_is_random(parts) or any(_is_random([part]) for part in parts))


def _is_random(parts: list[str]) -> bool:
    oddness = sum(map(_oddness, parts))
    return oddness >= max(_LEAST_ODDNESS, _ODDNESS_PER_CHARACTER * len("_".join(parts)))


def _oddness(part: str) -> float:
    """Random text has rare pairs of letters, and keeps changing between cases and digits."""
    pieces = _PIECE.findall(part)
    rare = {piece: _rare_pairs(piece.lower()) for piece in pieces if not piece.isdigit()}
    # The plain words of a class's name make up for its initials and versions.
    plain = sum(w.istitle() and len(w) > _SHORTEST_WORD and not n for w, n in rare.items())
    return sum(rare.values()) + sum(starmap(_oddness_of_change, pairwise(pieces))) - plain


def _rare_pairs(word: str) -> int:
    return sum(a + b not in _USUAL_PAIRS for a, b in pairwise(word))


def _oddness_of_change(before: str, after: str) -> float:
    shorter, longer = sorted(map(len, (before, after)))
    if before.isdigit() or longer < _SHORTEST_WORD:
        return 0.5 if after.isdigit() else 1
    return 0.5 if shorter < _SHORTEST_WORD - 1 else 0


def redact(text: str) -> str:
    """A message or a path, without each word and each quotation that is no name."""
    return _QUOTED_OR_WORD.sub(_shown, text)


def _shown(match: re.Match[str]) -> str:
    if match[1]:
        return match[0] if is_name(match[2]) else HIDDEN
    word = match[0].strip(_PUNCTUATION)
    if is_name(word) or not any(map(str.isalnum, word)):
        return match[0]
    if all(part.isidentifier() for part in word.split(".")):  # ``package.module.name``
        return re.sub(r"\w+", lambda part: part[0] if is_name(part[0]) else HIDDEN, match[0])
    return match[0].replace(word, HIDDEN)
