"""Programs with no framework, whose processes are cheap."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tests.programs import environment, run_python

_LAUNCHER = ("-m", "memguard", "run")
_PROGRAM = """
import os, random, shutil, sys, time, memguard
from pathlib import Path
from tests.restart.native import leak

def main():
    model = {{"weight": 0.0}}
{before}
    with memguard.watch(model, on_limit="restart", {options}) as guard:
        for epoch in guard.epochs(range({epochs})):
            for _ in range(10):
                model["weight"] += random.random()
                leak()
                guard.step()
{each_epoch}
{after}

main()
"""


def write(before="", each_epoch="", after="", options="", epochs=8):
    """A loop that has room for five epochs or so."""
    parts = {"before": (before, 4), "each_epoch": (each_epoch, 12), "after": (after, 4)}
    code = {name: textwrap.indent(textwrap.dedent(s), " " * n) for name, (s, n) in parts.items()}
    Path("train.py").write_text(_PROGRAM.format(**code, options=options, epochs=epochs))


def launch(*arguments, given="", **variables):
    return subprocess.run(
        [sys.executable, *_LAUNCHER, "train.py", "{}", *arguments],
        env=environment({"LEAKY": "1", **variables}),
        input=given,
        capture_output=True,
        text=True,
        timeout=120,
    )


def once(**variables):
    """One process, as another launcher would start it."""
    late = {"LEAKY": "1", "MEMGUARD_RUN_DIR": "run", **variables}
    return run_python("train.py", "{}", preload=("memguard.guard.session",), late=late)


def resumed(done):
    assert done.returncode == 0, done.stderr[-3000:]
    assert "resumed in epoch" in done.stderr
    return done


def unbroken():
    done = once(LEAKY="", MEMGUARD_RUN_DIR="")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
