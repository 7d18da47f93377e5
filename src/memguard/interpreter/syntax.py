"""The syntax tree of a program's source, read without the program noticing."""

from __future__ import annotations

import ast
import warnings

from memguard.interpreter import turns


def parse_quietly(source: str | bytes) -> ast.Module | None:
    """None if it is no Python. The user saw any ``SyntaxWarning`` on import."""
    # The filters are the whole process's, so no other thread may run under these.
    with turns.take_turn("parse"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return None
