"""Run an unedited script with its training guarded."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import yaml

from memguard.cli import supervisor
from memguard.cli.common import SETTINGS_FILE, CommandError, log_root, writing
from memguard.config import Config, resolve_config
from memguard.errors import LogError
from memguard.integrations.restart.point import LAUNCHER, read_point
from memguard.records import Outcome
from memguard.reporting.console import say
from memguard.reporting.log.folders import RUN_DIR, given_folder, slurm_name, stamp
from memguard.reporting.log.reader import has_living_author, load_report
from memguard.reporting.text import format_block

_OPTIONS_WITH_A_VALUE = ("--config", "--fix", "--set")
_STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")
_KILLED = (-9, 128 + 9)  # by SIGKILL, directly or as a launcher passes it on
_WAIT_FOR_RANKS = 60  # seconds. Until they have ended they hold their memory
_WAIT_FOR_A_FIT = 30  # seconds, which most imports and set-ups take less than
_SOUGHT = "Lightning, Keras or Hugging Face fit, and no step of a torch optimizer"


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
    with _warning_if_idle(folder) if config.enabled else nullcontext():
        status, restarts = _run_to_the_end(command, environment, folder)
    if config.enabled:
        _explain(status, folder, has_restarted=restarts > 0)
    return supervisor.end_like(status)


def _run_to_the_end(
    command: list[str], environment: dict[str, str], folder: Path
) -> tuple[int, int]:
    """The last status, and how many restarts there were.

    A new restart point decides, and not status 75, which launchers of ranks do not pass on.
    """
    launcher, restarts = supervisor.create(), 0
    while True:
        before = read_point(folder)
        status = launcher.run(command, environment)
        if status == 0 or launcher.was_told_to_end or read_point(folder) in (None, before):
            return status, restarts
        deadline = time.monotonic() + _WAIT_FOR_RANKS
        while has_living_author(folder) and time.monotonic() < deadline:
            time.sleep(0.1)
        restarts += 1
        say(format_block("starting the program again"))


@contextmanager
def _warning_if_idle(folder: Path) -> Iterator[None]:
    def look() -> None:
        try:
            load_report(folder)
        except LogError:
            say(format_block(f"nothing is guarded yet: no {_SOUGHT}, in {_WAIT_FOR_A_FIT} s"))

    timer = threading.Timer(_WAIT_FOR_A_FIT, look)
    timer.daemon = True
    if sys.platform == "win32":
        timer.start()
    else:  # a thread inherits the mask, and must take none of the signals that are passed on
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        timer.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        timer.cancel()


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
        draft = path.with_suffix(
            f".{os.urandom(4).hex()}"
        )  # the tasks of a Slurm step all write it
        draft.write_text(yaml.safe_dump(options, sort_keys=False), encoding="utf-8")
        draft.replace(path)
    return path


def _explain(status: int, folder: Path, *, has_restarted: bool) -> None:
    """Say what the program could not say for itself."""
    if status in _KILLED:
        say(format_block("the program was killed (SIGKILL), perhaps because memory ran out"))
    try:
        report = load_report(folder)
    except LogError:
        if status == 0 or status in _KILLED:
            say(format_block(f"nothing was guarded: no {_SOUGHT}"))
        return
    died_with_findings = report.outcome == Outcome.KILLED and (report.findings or report.notes)
    if has_restarted or status in _KILLED or (status != 0 and died_with_findings):
        say(str(report))
