"""A program that prints the surviving allocations of memray's captures, by Python call stack.

It is run by its path and imports nothing of memguard, to start quickly.
"""

from __future__ import annotations

import importlib
import json
import sys
from collections import defaultdict
from typing import Any

_MOST_STACKS = 400
_NATIVE_FRAMES = 16


def surviving(memray: Any, descriptor: int) -> list[object]:
    with memray.FileReader(f"/dev/fd/{descriptor}") as reader:
        groups = defaultdict(list)
        for record in reader.get_leaked_allocation_records(merge_threads=True):
            is_mapping = record.allocator == memray.AllocatorType.MMAP
            groups[is_mapping, tuple(record.stack_trace())].append(record)
        sizes = {key: sum(record.size for record in group) for key, group in groups.items()}
        has_symbols = reader.metadata.has_native_traces
        stacks: list[object] = []
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_STACKS]:
            largest = max(groups[key], key=lambda record: record.size)
            native = largest.native_stack_trace(_NATIVE_FRAMES) if has_symbols else []
            stacks.append((sizes[key], *key, native))
        return stacks


def main() -> None:
    job = json.load(sys.stdin)
    # Last, so that a file of the user's cannot stand in for a module of the standard library.
    sys.path += job["path"]
    memray = importlib.import_module("memray")
    json.dump([surviving(memray, descriptor) for descriptor in job["files"]], sys.stdout)


if __name__ == "__main__":
    main()
