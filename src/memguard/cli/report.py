"""Show the report of a finished, killed or running run."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from memguard.cli.common import (
    CHECK_FAILED,
    OK,
    SETTINGS_FILE,
    CommandError,
    log_root,
    show,
    writing,
)
from memguard.config import resolve_config, values
from memguard.records import Status
from memguard.reporting.comparison import why_unfinished
from memguard.reporting.console import say, tell
from memguard.reporting.footprint import footprints, format_excess
from memguard.reporting.log.reader import load_report
from memguard.reporting.report import Report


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
    parser.add_argument(
        "--fail-above",
        type=size_argument,
        metavar="SIZE",
        help="exit with 1 if the peak on any device was above SIZE, and list the holders",
    )


def execute(arguments: argparse.Namespace) -> int:
    report = load_run(arguments.log or log_root(resolve_config(None, {})))
    if arguments.html:
        _write_page(report, arguments.html)
    show(json.dumps(report.to_dict(), indent=2) if arguments.json else str(report))
    is_suspect = any(note.status == Status.SUSPECTED for note in report.notes)
    leaks = report.findings and (arguments.fail_on_leak or arguments.fail_on_suspect)
    excesses = _excesses(report, arguments.fail_above)
    for excess in excesses:
        say(excess) if arguments.json else show(f"\n{excess}")
    if excesses or leaks or (is_suspect and arguments.fail_on_suspect):
        return CHECK_FAILED
    if arguments.fail_above is not None and (reason := why_unfinished(report)):
        raise CommandError(f"{reason}, so it is not known to keep within the budget")
    return OK


def load_run(path: Path) -> Report:
    report = load_report(path)
    _refuse_if_outdated(report, path)
    return report


def size_argument(text: str, example: str = "2GiB") -> int:
    """A bare number would be bytes, which nobody means here."""
    try:
        if not text.strip()[-1:].isalpha():
            raise ValueError(f"expected a unit, as in {example}")
        return values.size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, and got {text!r}") from None


def _excesses(report: Report, budget: int | None) -> list[str]:
    if budget is None:
        return []
    over = (each for each in footprints(report).values() if each.peak > budget)
    return [format_excess(report, each, budget) for each in over]


def _refuse_if_outdated(report: Report, root: Path) -> None:
    """A run that was not watched leaves only its settings, and must not pass on an older log."""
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
    tell(f"wrote {path}")
