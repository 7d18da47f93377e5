"""Write a commented YAML file of the default settings."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from memguard.cli.common import OK, CommandError, show, writing
from memguard.config import default_yaml
from memguard.reporting.console import tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        default="memguard.yaml",
        metavar="FILE",
        help="default: %(default)s; - for standard output",
    )
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.file == "-":
        show(default_yaml().rstrip("\n"))
        return OK
    path = Path(arguments.file)
    if os.path.lexists(path) and not arguments.force:
        raise CommandError(f"{path} exists; --force replaces it")
    with writing(path):
        path.write_text(default_yaml(), encoding="utf-8")
    tell(f"wrote {path}")
    return OK
