"""Runs a small leaking loop under ``memguard.watch`` and checks what it is told."""

import gc
import runpy
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.findings import line_of, the_finding

MIB = 2**20

_PROGRAM = """\
import memguard
import numpy as np
{imports}
MIB = 2**20

def chunk():
    return np.ones(MIB, np.uint8)

model = {model}
{setup}
with memguard.watch(model) as guard:
    for epoch in guard.epochs(range({epochs})):
{body}
{cleanup}
"""


@dataclass(frozen=True)
class Leak:
    """``body`` keeps 1 MiB each epoch. The line to blame, if any, ends in ``# here``."""

    holder: str
    setup: str
    body: str
    cleanup: str = ""
    kind: str = "holder-growth"
    epochs: int = 8


@pytest.fixture(scope="module")
def small_heap():
    """Hide what earlier tests imported from the collector, so that each collection is quick."""
    gc.collect()
    gc.freeze()


def cases(leaks):
    return pytest.mark.parametrize("leak", leaks.values(), ids=leaks.keys())


def watch(leak, imports="", model="None"):
    path = Path("train.py").absolute()  # a new folder for each test, and so a new call site
    path.write_text(
        _PROGRAM.format(
            imports=imports,
            model=model,
            epochs=leak.epochs,
            setup=textwrap.dedent(leak.setup),
            body=textwrap.indent(textwrap.dedent(leak.body), " " * 8),
            cleanup=textwrap.dedent(leak.cleanup),
        )
    )
    gc.collect()  # or an earlier program's leak is freed during this one
    return runpy.run_path(str(path), run_name="__main__")["guard"]


def assert_named(leak, **program):
    finding = the_finding(watch(leak, **program))

    assert (finding.kind, finding.holder) == (leak.kind, leak.holder), finding
    assert finding.growth_bytes == pytest.approx(MIB, rel=0.25), finding
    if "# here" in leak.setup + leak.body:
        assert line_of(finding).endswith("# here"), line_of(finding)
    else:
        assert finding.location is None, line_of(finding)
