"""Runs a test's program in a process of its own, for a clean heap or another Keras backend."""

import json
import os
import subprocess
import sys
import textwrap
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

ROOT = Path(__file__).parents[1]


# What each takes seconds to import, the parts that it imports late included.
TORCH = ("torch", "torch._dynamo", "lightning.pytorch")
KERAS = ("keras",)
TRANSFORMERS = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
_SECONDS = 300


def run_python(*arguments, preload=(), late=None, **variables):
    """The finished process, whatever its exit status. It can import ``tests``.

    With ``preload`` it is forked from a process that has imported those modules, and no more.
    ``late`` holds variables that those imports do not read, which need no server of their own.
    """
    arguments = list(map(str, arguments))
    if preload and sys.platform == "linux" and all(find_spec(n.split(".")[0]) for n in preload):
        return _run_forked(arguments, preload, variables, late or {})
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment(variables | (late or {})),
        capture_output=True,
        text=True,
        timeout=_SECONDS,
    )


def environment(variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def _run_forked(arguments, preload, variables, late):
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    server = _server(preload, **changed)
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        job = {
            "arguments": arguments,
            "folder": os.getcwd(),
            "variables": environment(variables | late),
            "outputs": [stdout.name, stderr.name],
            "seconds": _SECONDS,
        }
        print(json.dumps(job), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


@cache
def _server(preload, **variables):
    """It ends as its input closes, with this process."""
    command = [sys.executable, Path(__file__).with_name("preloaded.py"), *preload]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=environment(variables), text=True, **pipes)


def first_only(first, *others):
    """Parameters of which ``make test`` runs the first: each costs a process and its imports."""
    values = (other if isinstance(other, tuple) else (other,) for other in others)
    return [first, *(pytest.param(*value, marks=pytest.mark.slow) for value in values)]


def write_program(source, name="program.py"):
    path = Path(name).absolute()
    path.write_text(textwrap.dedent(source))
    return path


def result_of(*arguments, **options):
    """The JSON on the last line that a successful program printed."""
    done = run_python(*arguments, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])
