"""Parses the command line, and turns every expected failure into one line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from memguard.cli import compare, doctor, init, report, run
from memguard.cli.common import BAD_INPUT, CommandError
from memguard.errors import MemGuardError
from memguard.imports import own_imports
from memguard.reporting.console import tell

_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    own, program = run.split_arguments(sys.argv[1:] if argv is None else argv)
    try:
        with own_imports:  # no code of the program's runs in this process
            arguments = _parser().parse_args(own, argparse.Namespace(program=program))
            return int(arguments.execute(arguments))
    except MemGuardError as error:
        tell(f"error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="memguard",
        description="Find memory leaks in training runs, and explain out-of-memory failures.",
    )
    parser.add_argument("--version", action="version", version=f"memguard {_version()}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (run, report, compare, doctor, init):
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").strip()
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _version() -> str:
    try:
        return metadata.version("memguard-ml")
    except metadata.PackageNotFoundError:
        return "(not installed)"
