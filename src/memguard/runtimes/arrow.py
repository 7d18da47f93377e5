"""Arrow, whose pool takes its memory past malloc. Parquet readers and datasets use it."""

from __future__ import annotations

import sys

from memguard.interpreter.introspect import class_package, derives
from memguard.runtimes.base import Reader, Runtime

_GROWN_BY_CONCATENATION = "Table", "RecordBatch", "ChunkedArray", "Array"


class _Arrow(Runtime):
    def reader(self, cls: type) -> Reader | None:
        """Its data may lie in a mapped file, so only rows are counted. The counters size them."""
        if class_package(cls) != "pyarrow":  # a subclass's may be half made, and crash when read
            return None
        for name in _GROWN_BY_CONCATENATION:
            if derives(cls, base := getattr(sys.modules["pyarrow.lib"], name)):
                rows = base.num_rows.__get__ if hasattr(base, "num_rows") else base.__len__
                return Reader(native=True, age=rows, members=lambda _: ())
        return None

    def outside_malloc(self) -> int:
        pool = sys.modules["pyarrow.lib"].default_memory_pool()
        return 0 if pool.backend_name == "system" else int(pool.bytes_allocated())


RUNTIME = _Arrow()
