"""Show how memory differs between two runs, and what holds the difference."""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from memguard.cli.common import CHECK_FAILED, OK, show
from memguard.cli.report import load_run, size_argument
from memguard.reporting.comparison import Change, compare, describe


@dataclass(frozen=True)
class _Allowance:
    text: str
    size: int = 0
    share: float = 0

    def is_passed_by(self, peak: Change) -> bool:
        return peak.differs and peak.rise > self.size + self.share * peak.before_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("before", "after"):
        about = "a run's folder, or a folder of runs for the newest"
        parser.add_argument(name, type=Path, metavar=name.upper(), help=about)
    parser.add_argument(
        "--fail-above",
        type=_allowance,
        metavar="RISE",
        help="exit with 1 if the peak on any device rose by more than this: 10%% or 200MiB",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def execute(arguments: argparse.Namespace) -> int:
    comparison = compare(load_run(arguments.before), load_run(arguments.after))
    allowed = arguments.fail_above
    over = [peak for peak in comparison.peaks if allowed and allowed.is_passed_by(peak)]
    title = f"{describe(over[0])}, above the {allowed.text} allowed" if over else None
    show(json.dumps(comparison.to_dict(), indent=2) if arguments.json else comparison.format(title))
    return CHECK_FAILED if over else OK


def _allowance(text: str) -> _Allowance:
    if not text.endswith("%"):
        return _Allowance(text, size=size_argument(text, "10% or 200MiB"))
    if not text[:-1].strip().replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"expected a share such as 10%, and got {text!r}")
    return _Allowance(text, share=float(text[:-1]) / 100)
