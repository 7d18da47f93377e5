"""Step 4, as the fit resumes: its logs and its output folder go on where they were."""

from __future__ import annotations

import atexit
import io
import mmap
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from memguard.integrations.restart import files, objects
from memguard.integrations.restart.files import journal
from memguard.measure.walk.tracked import instances_of

_EVENT_WRITERS = (
    "torch.utils.tensorboard.SummaryWriter",
    "tensorboardX.SummaryWriter",
    "tensorflow.python.ops.summary_ops_v2.SummaryWriter",
)


def flush() -> list[Any]:
    """Every file that is open for writing. Returns them."""
    for writer in objects.instances_named(*_EVENT_WRITERS):  # each has a queue of its own
        with suppress(Exception):
            writer.flush()
    found = instances_of(io.IOBase.__mro__[1])  # the real base of every file
    flushed = []
    for file in sorted(found, key=lambda file: not issubclass(type(file), io.TextIOBase)):
        with suppress(Exception):  # closed, or no real file
            if file.writable() and file.fileno() > 2 and file.seekable():
                file.flush()
                flushed.append(file)
    return flushed


def log_sizes(since: float, run: Path) -> dict[str, int]:
    """Of the files that the fit has been adding to."""
    names = (getattr(file, "name", None) for file in flush())
    paths = journal.appended | {os.path.abspath(n) for n in names if isinstance(n, str)}
    details = {os.path.realpath(p): os.stat(p) for p in paths if os.path.isfile(p)}
    return {
        path: each.st_size
        for path, each in details.items()
        if each.st_mtime >= since and not Path(path).is_relative_to(run.resolve())
    }


def resume(sizes: Mapping[str, int], surplus: Path | None) -> list[str]:
    """Returns remarks. ``surplus`` is a folder, if a killed process has gone past the point."""
    open_files, remarks = flush(), []
    files.put_back()
    for path, size in sizes.items():
        if os.path.isfile(path) and os.path.getsize(path) > size:
            if surplus:
                surplus.mkdir(exist_ok=True)
                copy = shutil.copy2(path, surplus / f"{os.urandom(2).hex()}-{Path(path).name}")
                remarks.append(f"{path} was cut back to the restart point; all of it is in {copy}")
            if surplus or _ends_with_a_repeat(path, size):
                os.truncate(path, size)
    for file in open_files:
        with suppress(OSError, ValueError, AttributeError, TypeError):  # a wrapper may have no mode
            if file.mode[0] in "wax":
                file.seek(0, os.SEEK_END)
    return remarks


def _ends_with_a_repeat(path: str, size: int) -> bool:
    """Such as a header. Anything else may be from another run that shares the log."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(content[size:], 0, size) >= 0


def rejoin(made_before: Sequence[str]) -> list[str]:
    """Make each path that has a new time or number in its name a link to the first set-up's.

    Returns the links.
    """
    pairs = dict(_pairs(made_before))
    links = [new for new in pairs if not any(Path(new) in Path(other).parents for other in pairs)]
    if links:
        flush()
    for new in links:
        inside = Path.cwd().relative_to(new) if Path.cwd().is_relative_to(new) else None
        _merge(Path(new), Path(pairs[new]))
        os.symlink(pairs[new], new, target_is_directory=os.path.isdir(pairs[new]))
        journal.links[new] = pairs[new]
        if inside:
            os.chdir(pairs[new] / inside)
    return links


def unlink_at_exit(links: Sequence[str]) -> None:
    @atexit.register
    def unlink() -> None:
        for link in filter(os.path.islink, links):
            os.remove(link)


def _pairs(made_before: Sequence[str]) -> Iterator[tuple[str, str]]:
    left = [path for path in dict.fromkeys(made_before) if path not in journal.made]
    anew = dict.fromkeys(path for path in journal.made if path not in made_before)
    for new in filter(os.path.exists, anew):
        if old := next((old for old in left if _is_named_alike(old, new)), None):
            left.remove(old)
            if Path(old).name != Path(new).name:
                yield new, old


def _is_named_alike(old: str, new: str) -> bool:
    is_temporary = Path(old).name[:3] == Path(new).name[:3] == "tmp" and len(old) == len(new)
    return is_temporary or files.STAMP.sub("#", old) == files.STAMP.sub("#", new)


def _merge(new: Path, old: Path) -> None:
    """A file that is in both gets the new inode, which may be open, and later the old content."""
    if new.is_dir() and not new.is_symlink():
        old.mkdir(parents=True, exist_ok=True)
        for each in list(new.iterdir()):
            _merge(each, old / each.name)
        new.rmdir()
    else:
        files.set_aside(str(old), always=True)
        new.replace(old)
