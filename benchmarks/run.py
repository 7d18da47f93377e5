"""What memguard costs. Each measurement has a process of its own; run it on an idle machine."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

MIB = 2**20
STEP_SECONDS, STEPS, EPOCHS = 0.005, 400, 30
# The other tools cost the same in every epoch, so a few are enough.
EPOCHS_BY_TOOL = {
    "bare": 10,
    "memguard": EPOCHS,
    "memguard+leak": EPOCHS,
    "device-stats": 4,
    "memray": 4,
    "tracemalloc": 4,
}
FRAMEWORKS = ("lightning", "keras")


def python(code):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent.absolute()),
        "KERAS_BACKEND": "tensorflow",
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


def show(label, text):
    print(f"{label:<42}{text}", flush=True)


def rows_for_one_step(framework):
    """The batch size at which a step takes 5 ms on this machine."""
    small, large = (
        measure("training.train", framework, "bare", rows, 4, 100)["epoch"] / 100
        for rows in (32, 256)
    )
    rows = max(8, round(32 + (256 - 32) * (STEP_SECONDS - small) / (large - small)))
    step = measure("training.train", framework, "bare", rows, 3, STEPS)["epoch"] / STEPS
    return max(8, round(rows * STEP_SECONDS / step))  # an epoch's own cost skews short ones


def overhead(rounds):
    for framework in FRAMEWORKS:
        rows, results = rows_for_one_step(framework), defaultdict(list)
        for _ in range(rounds):  # interleaved, so that a drift in speed meets every tool
            for tool, epochs in EPOCHS_BY_TOOL.items():
                if (framework, tool) != ("keras", "device-stats"):
                    result = measure("training.train", framework, tool, rows, epochs, STEPS)
                    results[tool].append(result)
        bare = _median(results["bare"], "epoch")
        for tool, runs in results.items():
            epoch = _median(runs, "epoch")
            text = f"{epoch:.2f} s per epoch, {epoch / bare:.2f} x bare"
            if tool.startswith("memguard"):
                text += f"; inside memguard {_median(runs, 'share'):.2%}"
                text += f", from epoch 7 on {_median(runs, 'later_share'):.2%}"
            show(f"{framework}, {tool}", text)


def _median(runs, name):
    return statistics.median(run[name] for run in runs)


def hooks(_rounds):
    for framework in FRAMEWORKS:
        show(
            f"{framework}, idle batch hook",
            f"{measure('training.idle_hooks', framework) * 1e6:.2f} µs",
        )


def size(rounds):
    sizes = ((200, 500_000), (2000, 500_000), (200, 5_000_000), (2000, 5_000_000))
    programs = {f"{m:,} modules, {n:,} objects": ("scale.large_program", m, n) for m, n in sizes}
    programs["the same, in blocks with BatchNorm"] = ("scale.large_program", *sizes[-1], "blocks")
    programs["2,000 Keras layers"] = ("scale.large_keras_model", 2000)
    for label, program in programs.items():
        runs = [measure(*program) for _ in range(rounds)]
        pauses = ", ".join(f"{run['longest'] * 1e3:.0f}" for run in runs)
        show(label, f"longest pause {pauses} ms; {_median(runs, 'inside'):.2f} s in all")


def length(_rounds):
    run = measure("scale.long_run", 100_000)
    first, last = (run[name] / 10_000 * 1e3 for name in ("first_tenth", "last_tenth"))
    show("a boundary, first and last 10,000", f"{first:.2f} ms, {last:.2f} ms")
    show("100,000 boundaries against 10,000", f"{run['whole'] / run['first_tenth']:.1f} x")
    show(
        "after 100,000 boundaries",
        f"+{run['memory'] / MIB:.1f} MiB, log {run['log'] / MIB:.1f} MiB",
    )


def importing(_rounds):
    code = "import time; t = time.perf_counter(); import memguard; print(time.perf_counter() - t)"
    show("import memguard", f"{statistics.median(python(code) for _ in range(5)) * 1e3:.0f} ms")


def main():
    parts = {part.__name__: part for part in (overhead, hooks, size, length, importing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    for name in arguments.only or parts:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
