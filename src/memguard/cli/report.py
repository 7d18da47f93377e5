"""Show the report of a finished, killed or running run."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from memguard.cli.common import LEAK_FOUND, OK, SETTINGS_FILE, CommandError, log_root, show, writing
from memguard.config import resolve_config
from memguard.records import Status
from memguard.reporting.console import say
from memguard.reporting.log.reader import load_report
from memguard.reporting.report import Report
from memguard.reporting.text import format_block


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log",
        nargs="?",
        type=Path,
        metavar="LOG_DIR",
        help="a run's folder, or a folder of runs for the newest (default: memguard_logs)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page to FILE")
    parser.add_argument(
        "--fail-on-leak", action="store_true", help="exit with 1 if a leak was confirmed or fixed"
    )
    parser.add_argument(
        "--fail-on-suspect",
        action="store_true",
        help="the same, and also for growth that the run was too short to confirm",
    )


def execute(arguments: argparse.Namespace) -> int:
    path = arguments.log or log_root(resolve_config(None, {}))
    report = load_report(path)
    _refuse_if_outdated(report, path)
    if arguments.html:
        _write_page(report, arguments.html)
    show(json.dumps(report.to_dict(), indent=2) if arguments.json else str(report))
    if arguments.fail_on_suspect and any(note.status == Status.SUSPECTED for note in report.notes):
        return LEAK_FOUND
    fails = arguments.fail_on_leak or arguments.fail_on_suspect
    return LEAK_FOUND if fails and report.findings else OK


def _refuse_if_outdated(report: Report, root: Path) -> None:
    """A script with no fit leaves only its settings, and must not pass on an earlier run's log."""
    last_seen = max((sample.time for sample in report.samples), default=math.inf)
    for settings in root.glob(f"*/{SETTINGS_FILE}"):
        if settings.parent != report.log_dir and settings.stat().st_mtime > last_seen:
            raise CommandError(f"the newest run, {settings.parent}, has logged no fit")


def _write_page(report: Report, path: Path) -> None:
    try:
        page = report.to_html()
    except ImportError as error:
        raise CommandError(str(error)) from None
    with writing(path):
        path.write_bytes(page.encode())
    say(format_block(f"wrote {path}"))
