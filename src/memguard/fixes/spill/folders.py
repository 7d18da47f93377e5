"""Choosing a folder whose files really leave memory."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

import psutil

_RAM_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs"}
_RAM_DEVICES = ("/dev/zram", "/dev/ram")


def usable_folder(wanted: Path | None) -> Path:
    """``wanted``, or else the temporary or the working folder. ``OSError`` says why not."""
    if wanted is None:
        temporary = Path(tempfile.gettempdir())
        wanted = Path.cwd() if _is_in_ram(temporary) else temporary
    folder = Path(os.path.realpath(os.path.expanduser(wanted)))
    if _is_in_ram(folder):
        raise OSError(errno.EINVAL, f"{folder} is kept in RAM, so set spill_dir to a real disk")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"{folder} cannot be created ({error.strerror})") from error
    return folder


def _is_in_ram(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    above = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    # Reversed, because the last of several mounts on one point hides the others.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    return mount is not None and (
        mount.fstype in _RAM_FILE_SYSTEMS or mount.device.startswith(_RAM_DEVICES)
    )
