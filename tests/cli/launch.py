"""Starts the real command in a child process."""

import os
import subprocess
import sys
import textwrap

MEMGUARD = (sys.executable, "-m", "memguard")


def write_script(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))


def run(folder, *command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=500
    )


def memguard_run(folder, *arguments, **variables):
    return run(folder, *MEMGUARD, "run", *arguments, **variables)
