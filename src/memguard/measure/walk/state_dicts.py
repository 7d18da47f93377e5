"""Recognising a state dict that outlived its save."""

from __future__ import annotations

from itertools import chain
from typing import Any

from memguard.measure.walk.catalogue import Catalogue
from memguard.measure.walk.live import LiveState
from memguard.runtimes.base import Block, Role

_MOST_KEYS = 50_000


def replaced_blocks(mapping: Any, live: LiveState, catalogue: Catalogue) -> list[Block] | None:
    """The storages that a state dict alone still owns, or None if ``mapping`` is no such dict.

    ``state_dict()`` aliases the model and costs nothing, until a module rebinds a buffer. A dict
    that owns a parameter is a copy made on purpose, like a moving average.
    """
    if not 1 < dict.__len__(mapping) <= _MOST_KEYS:
        return None
    if _role(next(chain.from_iterable([dict.keys(mapping)]), None), live) is None:
        return None
    aliased, owned = False, []
    for key, value in list(dict.items(mapping)):
        role, array = _role(key, live), catalogue.of(value).reader.array
        if role is None or array is None:
            continue
        for block in array.blocks(value):
            if block[0] in live.addresses:
                aliased = aliased or role is Role.PARAMETER
            elif role is Role.PARAMETER:
                return None
            else:
                owned.append(block)
    return owned if aliased else None


def _role(key: object, live: LiveState) -> Role | None:
    return live.names.get(key.rpartition(".")[2]) if type(key) is str and key else None
