"""Show what can be measured here, and check it against leaks of a known size."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from memguard.cli.common import CHECK_FAILED, OK, show
from memguard.measure.counters import nvml
from memguard.measure.counters.heap import heap_is_counted
from memguard.measure.counters.kernel import process_counters
from memguard.measure.counters.reader import Counters
from memguard.measure.walk.frame_locals import locals_readable
from memguard.records.units import counted, format_bytes
from memguard.reporting.text import format_block
from memguard.reporting.wording import Row

_FRAMEWORKS = "torch", "tensorflow", "jax"
_CHECKS = "python", *_FRAMEWORKS
_PACKAGES = "memguard", *_FRAMEWORKS, "lightning", "pytorch_lightning", "keras", "transformers"
_SECONDS = 55
_FAILED = "FAILED"
# Or each of the two would take most of every card, from the other and from any run that is on it.
_MODESTY = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "frameworks",
        nargs="*",
        type=_framework,
        metavar="FRAMEWORK",
        help=f"check only these: {', '.join(_CHECKS)} (default: all that are installed)",
    )


def execute(arguments: argparse.Namespace) -> int:
    """It prints no path, host name, process id or card's serial, so it is safe to pass on."""
    show(format_block("what this machine has", [*_versions(), *_limits(), *_counters()]))
    frameworks = arguments.frameworks or ["python", *filter(find_spec, _FRAMEWORKS)]
    with ThreadPoolExecutor(len(frameworks)) as pool:
        rows = [row for rows in pool.map(_check, frameworks) for row in rows]
    labels = [label for label, _ in rows]
    failed, passed = labels.count(_FAILED), labels.count("ok")
    title = f"{counted(failed, 'check')} failed" if failed else f"{counted(passed, 'check')} passed"
    show(format_block(title, rows))
    return CHECK_FAILED if failed else OK


def _framework(name: str) -> str:
    if name not in _CHECKS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_CHECKS)}, got {name!r}")
    return name


def _versions() -> Iterator[Row]:
    system = [platform.system(), platform.machine(), *platform.libc_ver()]
    yield "system", " ".join(filter(None, system))
    yield "python", f"{platform.python_implementation()} {platform.python_version()}"
    distributions = metadata.packages_distributions()  # tensorflow alone has half a dozen names
    for package in (*_PACKAGES, "psutil", "pynvml"):
        for name in sorted(set(distributions.get(package, ()))):
            yield "package", f"{name} {metadata.version(name)}"


def _limits() -> Iterator[Row]:
    for limit in (gauge.limit for gauge in Counters(None).read().gauges):
        yield (
            "limit",
            f"{limit.source}: {format_bytes(limit.total)}, {format_bytes(limit.used)} used",
        )


def _counters() -> Iterator[Row]:
    driver = nvml.driver_version()
    for is_there, name, loss in (
        (heap_is_counted(), "malloc's bytes in use", "small native leaks go unseen"),
        (process_counters("RssShmem"), "shared pages", "pinned and shared buffers go uncounted"),
        (locals_readable(), "local variables", "none is named as a holder"),
        (driver, f"NVML {driver or ''}".strip(), "on an NVIDIA card only the allocator is seen"),
    ):
        yield ("reads", name) if is_there else ("lacks", f"{name}, so {loss}")


def _check(framework: str) -> list[Row]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MEMGUARD_")} | _MODESTY
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders))
    with TemporaryDirectory() as folder:
        program = shutil.copy(Path(__file__).with_name("planted.py"), folder)
        try:
            done = subprocess.run(
                [sys.executable, program, framework],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            advice = f"not done after {_SECONDS} s; name one framework to give it the machine"
            return [*_rows_in(error.stdout or b""), (_FAILED, f"{framework}: {advice}")]
    rows = list(_rows_in(done.stdout))
    if done.returncode or not rows:
        rows.append((_FAILED, f"{framework}: the check ended with status {done.returncode}"))
    return rows


def _rows_in(output: bytes) -> Iterator[Row]:
    """A framework may print lines of its own."""
    for line in output.splitlines():
        with suppress(ValueError, TypeError, KeyError):
            label, words = json.loads(line)["memguard"]
            yield label, words
