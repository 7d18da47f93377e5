"""The memory limits of this process's control groups, v1 or v2."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from memguard.measure.counters.kernel import read_kernel_file
from memguard.records import Limit

_UNLIMITED = 1 << 62  # v1 has no word for it, and writes 2**63 rounded down to a page


@dataclass(frozen=True)
class _Version:
    limit_files: tuple[str, ...]
    usage_file: str
    # Usage includes the page cache, which the kernel gives up before it kills. Data that is read
    # a second time turns active, so leaving that list in would make any dataset look like a leak.
    cache_fields: tuple[str, ...]


_V1 = _Version(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
# Above memory.high nothing is killed, but the run is throttled to a crawl. Slurm sets it.
_V2 = _Version(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


@dataclass(frozen=True)
class Group:
    """One level of the hierarchy. Its files are read afresh, since containers get resized."""

    folder: str
    version: _Version
    inherited: int = _UNLIMITED  # from ancestors that the mount does not show

    def limit(self) -> Limit | None:
        """``None`` if the group is unlimited or can no longer be read."""
        total = self.ceiling()
        if total >= _UNLIMITED:
            return None
        try:
            usage = int(self._read(self.version.usage_file))
        except (OSError, ValueError):
            return None
        return Limit("cgroup", total, max(0, usage - self.stat(*self.version.cache_fields)))

    def ceiling(self) -> int:
        ceiling = self.inherited
        for name in self.version.limit_files:
            with suppress(OSError, ValueError):  # v2 writes "max"
                ceiling = min(ceiling, int(self._read(name)))
        return ceiling

    def stat(self, *fields: str) -> int:
        """The sum of those fields of ``memory.stat`` that can be read."""
        try:
            text = self._read("memory.stat")
        except OSError:
            return 0
        found = (re.search(rf"\n{field} (\d+)", "\n" + text) for field in fields)
        return sum(int(match[1]) for match in found if match)

    def _read(self, name: str) -> str:
        return read_kernel_file(f"{self.folder}/{name}")


def find_groups(proc: Path = Path("/proc/self")) -> list[Group]:
    """This process's memory group and its ancestors, or nothing where there are no cgroups."""
    try:
        version, path = _membership(_lines(proc / "cgroup"))
        folders = _visible_folders(path, list(_mounts(_lines(proc / "mountinfo"), version)))
        groups = [
            Group(str(folder), version)
            for folder in folders
            if (folder / version.limit_files[0]).exists()
        ]
    except (OSError, LookupError, ValueError):
        return []
    if groups and version is _V1:
        overall = groups[0].stat("hierarchical_memory_limit")
        if 0 < overall < min(group.ceiling() for group in groups):
            groups[-1] = replace(groups[-1], inherited=overall)
    return groups


def _membership(lines: list[str]) -> tuple[_Version, Path]:
    """A hybrid host lists a v2 group too, while memory is still controlled by v1."""
    paths = {}
    for line in lines:
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    return (_V1, paths["memory"]) if "memory" in paths else (_V2, paths[""])


def _mounts(lines: list[str], version: _Version) -> Iterator[tuple[Path, Path]]:
    """For each mount of the hierarchy, the group that it shows and the folder where."""
    for line in lines:
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        is_v1 = kind == "cgroup" and "memory" in options.split(",")
        if is_v1 if version is _V1 else kind == "cgroup2":
            root, folder = mount.split(" ")[3:5]
            yield _unescape(root), _unescape(folder)


def _visible_folders(group: Path, mounts: list[tuple[Path, Path]]) -> list[Path]:
    """The folders of a group and its ancestors, innermost first, in the mount that shows most."""
    for root, top in sorted(mounts, key=lambda mount: len(mount[0].parts)):
        if group.is_relative_to(root) and ".." not in group.parts:
            below = group.relative_to(root)
            return [top / level for level in (below, *below.parents)]
    return []


def _unescape(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field))


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()
