"""A run that would have died of its leak finishes, or stops with a checkpoint that resumes."""

import json
import sys
from pathlib import Path

import pytest

from memguard.records.units import MIB
from tests.lightning.tiny import Model, fit, loader, torch
from tests.programs import TORCH, result_of, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PROGRAM = Path(__file__).with_name("leaking_run.py")
# Without it malloc keeps freed tensors, and the limit counts them.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def run(**job):
    return result_of(PROGRAM, json.dumps(job), preload=TORCH, **(MALLOC if "rlimit" in job else {}))


@pytest.fixture(scope="module")
def bare():
    return run()


@pytest.mark.slow
@pytest.mark.recent_torch
def test_safe_fixes_hold_the_peak_under_a_third_with_the_same_results(bare):
    fixed = run(options={"fix": "safe"}, memory_limit=250)
    assert bare["peak"] > 600 * MIB
    assert fixed["peak"] < 640 * MIB / 3
    assert (fixed["weights"], fixed["kept"]) == (bare["weights"], bare["kept"])
    assert fixed["statuses"] == ["fixed"]


@pytest.mark.slow
def test_under_a_real_limit_the_bare_run_dies():
    done = run_python(PROGRAM, json.dumps({"rlimit": 200}), preload=TORCH, **MALLOC)
    assert done.returncode != 0
    assert "allocate" in done.stderr or "MemoryError" in done.stderr


@pytest.mark.slow
def test_under_a_real_limit_drop_lets_it_finish(bare):
    assert run(options={"drop": "model.kept"}, rlimit=200)["weights"] == bare["weights"]


def test_under_a_real_limit_it_stops_with_a_checkpoint_that_resumes():
    stopped = run(options={"on_limit": "stop"}, rlimit=200)
    assert 100 < stopped["steps"] < 200
    (path,) = Path().glob("memguard-*.ckpt")
    saved = torch.load(path, weights_only=True)
    assert saved["global_step"] == stopped["steps"]
    assert saved["optimizer_states"][0]["state"][0]["step"] == stopped["steps"]
    resumed = fit(Model(), data=loader(32), max_epochs=8, ckpt_path=path)
    assert resumed.global_step - 8 * 32 in (0, 1)  # Lightning 2.2 repeats the saved batch


@pytest.mark.slow
def test_it_stops_while_there_is_room_for_the_validation_pass_that_follows():
    stopped = run(options={"on_limit": "stop"}, rlimit=420, in_validation=40)
    assert stopped["steps"] < 20 * 32
    assert len(list(Path().glob("memguard-*.ckpt"))) == 1
