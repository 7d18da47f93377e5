"""Batches that loader workers have left in shared memory, where no process has them mapped."""

from __future__ import annotations

import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from memguard.records.observations import SHARED_MEMORY

_BATCH = re.compile(r"torch_(\d+)_\w+")  # with the pid of the process that made it
_BLOCK = 512


def abandoned_bytes(makers: Container[int | None], folder: str = SHARED_MEMORY) -> int:
    """Those that this process has mapped are its own, and have a holder."""
    total = 0
    with suppress(OSError):
        names = [
            n for n in os.listdir(folder) if (m := _BATCH.fullmatch(n)) and int(m[1]) in makers
        ]
        maps = Path("/proc/self/maps").read_text(errors="replace") if names else ""
        for name in set(names) - {match[0] for match in _BATCH.finditer(maps)}:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(folder, name)).st_blocks * _BLOCK
    return total
