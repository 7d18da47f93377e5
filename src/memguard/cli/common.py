"""What the commands share."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memguard.config import Config
from memguard.errors import MemGuardError
from memguard.reporting.console import encodable
from memguard.reporting.log.folders import DEFAULT_ROOT

SETTINGS_FILE = "settings.yaml"  # in the folder of each ``memguard run``

OK = 0
CHECK_FAILED = 1
BAD_INPUT = 2


class CommandError(MemGuardError):
    """A command cannot do what was asked."""


def log_root(config: Config) -> Path:
    return config.log_dir if isinstance(config.log_dir, Path) else Path(DEFAULT_ROOT)


def show(text: str) -> None:
    """Print a command's result, whatever standard output can encode."""
    print(encodable(text, sys.stdout), flush=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
