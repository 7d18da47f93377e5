"""What memguard costs. Each measurement has a process of its own; run it on an idle machine."""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

MIB = 2**20
IMPORT = """
import time, torch
started = time.process_time()
import memguard
memguard.watch
print(time.process_time() - started)
"""

# For each: how it is guarded, the program, its epochs, and the epochs of a fit under other tools.
PROGRAMS = {
    "dense network, Lightning": ("with_callback", "with_lightning.dense", 30, 1),
    "dense network, Keras": ("with_callback", "with_keras.dense", 30, 1),
    "GAN": ("with_callback", "with_lightning.gan", 14, 1),
    "DQN": ("with_callback", "with_lightning.dqn", 32, 2),
    "transformer": ("with_callback", "with_lightning.transformer", 12, 1),
    "MobileNet": ("with_callback", "with_keras.mobilenet", 8, 1),
    "a figure in each epoch": ("with_callback", "with_lightning.figures", 20, 2),
    "Hugging Face": ("with_callback", "with_transformers.fine_tune", 6, 1),
    "unedited loop": ("unedited", "plain.classifier", 15, 1),
    "unedited inference": ("unedited", "plain.inference", 1000, None),
    "2,000 epochs of 10 ms": ("short_epochs", "plain.full_batch", 2000, None),
    "twenty small trials": ("search", "with_lightning.trial", 2, None),
    "a long dense network": ("with_callback", "with_lightning.dense", 150, None),
    "a long DQN": ("with_callback", "with_lightning.dqn", 320, None),
    "a leak, Lightning": ("with_leak", "with_lightning.leaking", 30, None),
    "a leak, Keras": ("with_leak", "with_keras.leaking", 30, None),
}
LARGE = {
    "2,000 torch modules": "scale.large_program",
    "2,000 Keras layers": "scale.large_keras_model",
}


def python(code):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent.absolute()),
        "KERAS_BACKEND": "tensorflow",
        "MPLBACKEND": "agg",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def measure(function, *arguments):
    module = function.partition(".")[0]
    return python(f"import json, {module}; print(json.dumps({function}(*{arguments!r})))")


def overhead(label, *, others):
    way, program, epochs, few = PROGRAMS[label]
    run = measure(f"overhead.{way}", program, epochs)
    promise = 3 + 0.02 * run["seconds"] if way == "with_leak" else 1 + 0.01 * run["seconds"]
    spent = run["inside"] + import_seconds()
    text = (
        f"{run['fixed']:.2f} s + {run['share']:.2%} of {run['seconds']:.0f} s; with importing, "
        f"{spent:.2f} s of {promise:.2f} promised; longest pause {_pause(run)}"
    )
    if few and others:
        added = measure("overhead.other_tools", program, few)
        text += "".join(f"; {tool} {share:.2%}" for tool, share in added.items())
    return text


def pause(label, **_):
    return f"longest pause {_pause(measure(LARGE[label], 2000, 5_000_000))}"


def length(_label, **_):
    run = measure("scale.long_run", 100_000)
    return (
        f"the last tenth takes {run['slowdown']:.2f} x the first; "
        f"+{run['memory'] / MIB:.1f} MiB, log {run['log'] / MIB:.1f} MiB"
    )


@cache
def import_seconds():
    return min(python(IMPORT) for _ in range(3))


def importing(_label, **_):
    return f"{import_seconds():.2f} s"


def _pause(run):
    return f"{run['longest'] * 1e3:.0f} ms"


def main():
    parts = dict.fromkeys(PROGRAMS, overhead) | dict.fromkeys(LARGE, pause)
    parts |= {"100,000 empty epochs": length, "importing": importing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows with one of these")
    parser.add_argument("--alone", action="store_true", help="leave out the other tools")
    arguments = parser.parse_args()
    # As pip does. Otherwise a checkout's modules are compiled inside the hooks that import them.
    compileall.compile_dir(Path(find_spec("memguard").origin).parent, quiet=1)
    for label, part in parts.items():
        if any(word in label for word in arguments.words or [""]):
            print(f"{label:<28}{part(label, others=not arguments.alone)}", flush=True)


if __name__ == "__main__":
    main()
