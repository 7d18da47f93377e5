"""Runs a test's program in a process of its own, for a clean heap or another Keras backend."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_python(*arguments, **variables):
    """The finished process, whatever its exit status. It can import ``tests``."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
        timeout=400,
    )


def first_only(first, *others):
    """Parameters of which ``make test`` runs the first: each costs a process and its imports."""
    values = (other if isinstance(other, tuple) else (other,) for other in others)
    return [first, *(pytest.param(*value, marks=pytest.mark.slow) for value in values)]


def write_program(source, name="program.py"):
    path = Path(name).absolute()
    path.write_text(textwrap.dedent(source))
    return path


def result_of(*arguments, **variables):
    """The JSON on the last line that a successful program printed."""
    done = run_python(*arguments, **variables)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])
