"""Run an unedited script with its training guarded."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import yaml

from memguard.cli.common import SETTINGS_FILE, CommandError, log_root, writing
from memguard.cli.launcher import launch
from memguard.config import Config, resolve_config
from memguard.integrations.restart.point import LAUNCHER
from memguard.reporting.log.folders import RUN_DIR, given_folder, slurm_name, stamp

_OPTIONS_WITH_A_VALUE = ("--config", "--fix", "--set")
_STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--config FILE] [--fix LEVEL] [--set KEY=VALUE] (SCRIPT | -m MODULE) [ARGS ...]"
    )
    parser.add_argument("--config", metavar="FILE", help="YAML settings (see memguard init)")
    parser.add_argument("--fix", metavar="LEVEL", help="off, safe, aggressive, or names: a,b")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="any option; repeatable"
    )


def split_arguments(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """memguard's own arguments, and the program's, which argparse must not get to interpret."""
    if not argv or argv[0] != "run":
        return list(argv), []
    end = 1
    while end < len(argv) and argv[end].startswith("-") and not argv[end].startswith("-m"):
        if argv[end] == "--":
            return list(argv[:end]), list(argv[end + 1 :])
        end += 2 if argv[end] in _OPTIONS_WITH_A_VALUE else 1
    return list(argv[:end]), list(argv[end:])


def execute(arguments: argparse.Namespace) -> int:
    _check_program(arguments.program)
    config = resolve_config(
        arguments.config, dict(map(_setting, arguments.set)) | _overrides(arguments.fix)
    )
    name = slurm_name() or stamp(time.time(), os.getpid())
    folder = given_folder() or log_root(config).absolute() / name
    settings = _save_settings(config, folder)
    search_path = filter(None, (str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")))
    environment = {
        **os.environ,
        "MEMGUARD_CONFIG": str(settings),
        RUN_DIR: str(folder),
        LAUNCHER: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    command = [sys.executable, *arguments.program]
    return launch(command, environment, folder, enabled=config.enabled)


def _check_program(program: list[str]) -> None:
    if program in ([], ["-m"]):
        raise CommandError("name a script, or a module after -m (see memguard run --help)")
    if not program[0].startswith("-m") and not os.path.exists(program[0]):
        advice = " (leave out the interpreter)" if program[0].startswith("python") else ""
        raise CommandError(f"no such script: {program[0]}{advice}")


def _setting(assignment: str) -> tuple[str, object]:
    """Values stay as typed, so a pattern needs no quotes. Only a null and a list are YAML's."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise CommandError(f"--set takes KEY=VALUE, not {assignment!r}")
    if value.startswith("[") and value.endswith("]"):
        return key, value[1:-1].strip() or []
    return key, None if value in ("", "~") or value.lower() == "null" else value


def _overrides(fix: str | None) -> dict[str, object]:
    if fix is None:
        return {}
    return {"fix": [name.strip() for name in fix.split(",")] if "," in fix else fix}


def _save_settings(config: Config, folder: Path) -> Path:
    """A file reaches every child process, and callbacks that the script makes itself."""
    path = folder / SETTINGS_FILE
    options = {n: str(v.absolute()) if isinstance(v, Path) else v for n, v in config}
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # The tasks of a Slurm step all write it.
        draft = path.with_suffix(f".{os.urandom(4).hex()}")
        draft.write_text(yaml.safe_dump(options, sort_keys=False), encoding="utf-8")
        draft.replace(path)
    return path
