"""Run an unedited script with its training guarded."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import yaml

from memguard.cli import python_flags
from memguard.cli.common import SETTINGS_FILE, CommandError, log_root
from memguard.cli.launcher import launch
from memguard.config import resolve_config
from memguard.config.resolve import variables_for
from memguard.config.values import unquoted
from memguard.durable import drafted
from memguard.integrations.restart.point import LAUNCHER
from memguard.reporting.console import tell
from memguard.reporting.log import losses
from memguard.reporting.log.folders import RUN_DIR, given_folder, slurm_name, stamp

_OPTIONS_WITH_A_VALUE = ("--config", "--fix", "--set")
_LISTS = ("drop", "ignore")
_STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--config FILE] [--fix LEVEL] [--set KEY=VALUE] [PYTHON_FLAGS]"
        " (SCRIPT | -m MODULE) [ARGS ...]"
    )
    parser.add_argument("--config", metavar="FILE", help="YAML settings (see memguard init)")
    parser.add_argument("--fix", metavar="LEVEL", help="off, safe, aggressive, or names: a,b")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="any option; repeatable"
    )


def split_arguments(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """memguard's own arguments, and Python's, which argparse must not get to interpret."""
    if not argv or argv[0] != "run":
        return list(argv), []
    own, flags, rest = ["run"], [], list(argv[1:])
    while True:
        more, rest = python_flags.split_flags(rest)
        flags += more
        if rest[:1] == ["--"]:
            return own, flags + rest[1:]
        if not rest or not rest[0].startswith("-") or rest[0].startswith("-m"):
            return own, flags + rest
        length = 2 if rest[0] in _OPTIONS_WITH_A_VALUE else 1
        own, rest = own + rest[:length], rest[length:]


def execute(arguments: argparse.Namespace) -> int:
    flags, program = python_flags.split_flags(arguments.program)
    _check_program(program)
    fix = [] if arguments.fix is None else [f"fix={arguments.fix}"]
    config = resolve_config(arguments.config, _settings([*arguments.set, *fix]))
    name = slurm_name() or stamp(time.time(), os.getpid())
    folder = given_folder() or log_root(config).absolute() / name
    options = {n: str(v.absolute()) if isinstance(v, Path) else v for n, v in config}
    flags, environment = python_flags.allowing_startup(python_flags.own_flags() + flags, os.environ)
    search_path = filter(None, (str(_STARTUP_FOLDER), environment.get("PYTHONPATH")))
    environment |= {
        **variables_for(folder / SETTINGS_FILE, options),
        RUN_DIR: str(folder),
        LAUNCHER: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    try:
        _save(options, folder / SETTINGS_FILE)
        environment[losses.FOLDER_STATE] = losses.MADE
    except OSError as error:
        tell(losses.refusal(folder, error))
        environment[losses.FOLDER_STATE] = losses.REFUSED
    command = [sys.executable, *flags, *program]
    replays = config.enabled and (config.on_limit == "restart" or _asks_for_restarts(program[0]))
    return launch(command, environment, folder, enabled=config.enabled, replays=replays)


def _asks_for_restarts(script: str) -> bool:
    """A guard that the script makes itself comes too late to have the set-up replayed."""
    source = Path(script).read_bytes() if os.path.isfile(script) else b""
    return bool(re.search(rb"on_limit\W+restart", source))


def _check_program(program: list[str]) -> None:
    if program in ([], ["-m"]):
        raise CommandError("name a script, or a module after -m (see memguard run --help)")
    if not program[0].startswith("-m") and not os.path.exists(program[0]):
        advice = " (leave out the interpreter)" if program[0].startswith("python") else ""
        raise CommandError(f"no such script: {program[0]}{advice}")


def _settings(assignments: list[str]) -> dict[str, object]:
    """Values stay as typed, so a pattern needs no quotes. A list that is set again grows."""
    settings: dict[str, object] = {}
    for assignment in assignments:
        key, equals, typed = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise CommandError(f"--set takes KEY=VALUE, not {assignment!r}")
        value: object = None if typed.lower() in ("", "~", "null") else unquoted(typed)
        if key in _LISTS and key in settings:
            lists = (resolve_config({key: each}, {}) for each in (settings[key], value))
            value = [item for config in lists for item in getattr(config, key)]
        settings[key] = value
    return settings


def _save(options: dict[str, object], path: Path) -> None:
    with drafted(path) as draft:  # the tasks of a Slurm step all write it
        draft.write_text(yaml.safe_dump(options, sort_keys=False), encoding="utf-8")
