"""Arrow, whose pool takes its memory past malloc. Parquet readers and datasets use it."""

from __future__ import annotations

import sys

from memguard.runtimes.base import Runtime


class _Arrow(Runtime):
    """It has no reader: an array may as well lie in a mapped file, so the counters size them."""

    def outside_malloc(self) -> int:
        pool = sys.modules["pyarrow.lib"].default_memory_pool()
        return 0 if pool.backend_name == "system" else int(pool.bytes_allocated())


RUNTIME = _Arrow()
