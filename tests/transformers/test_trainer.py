"""``memguard.transformers.MemGuard`` in the real Trainer."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import memguard
from tests.programs import TRANSFORMERS, first_only, run_python

pytestmark = [
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA"),
]

SCRIPT = Path(__file__).with_name("fine_tune.py")
OFTEN = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 4}
BEST = {"eval_strategy": "epoch", "save_strategy": "best", "metric_for_best_model": "score"}
BEST |= {"load_best_model_at_end": True}


def fine_tune(job, leaky="", folder="run"):
    late = {"LEAKY": leaky, "MEMGUARD_RUN_DIR": str(Path(folder).absolute())}
    return run_python(SCRIPT, json.dumps(job), preload=TRANSFORMERS, late=late)


def result(done):
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("hook", "phase"),
    first_only(("evaluation", "validation"), ("step", "train"), ("save", "checkpoint")),
)
def test_one_epoch_confirms_a_leak_in_its_phase_and_the_logger_hears_before_it_closes(hook, phase):
    job = {"leak": hook, "rows": 48, "arguments": OFTEN, "guard": {"metrics": True}}
    done = fine_tune(job)
    assert result(done)[2][-2:] == [1, "closed"], done.stderr
    (finding,) = memguard.load_report("run").findings
    assert (finding.holder, finding.phase, finding.status) == ("kept", phase, "confirmed")


@pytest.mark.slow
def test_a_healthy_run_is_quiet_and_has_the_same_weights():
    arguments = {**OFTEN, "num_train_epochs": 2, "eval_on_start": True}
    job = {"arguments": arguments, "two_sets": True, "rows": 12}
    done = fine_tune(job)
    assert "memguard: no leak found in 2 epochs" in done.stderr
    assert result(done) == result(fine_tune(job | {"guard": {"enabled": False}}))


@pytest.mark.slow
def test_a_death_is_explained():
    done = fine_tune({"rows": 120}, leaky="1")
    assert re.search(r"memguard: out of memory .*\n  where .*during training", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("room", [500, 4000])
def test_logits_that_an_evaluation_gathers_are_named_only_if_they_do_not_fit(room):
    arguments = {"eval_strategy": "steps", "eval_steps": 40, "per_device_eval_batch_size": 2}
    job = {"rows": 120, "held_out": 120, "words": 200_000, "room": room, "arguments": arguments}
    done = fine_tune(job | {"leaks": 0}, leaky="1")
    report = memguard.load_report("run")
    if room == 500:
        assert [finding.kind for finding in report.findings] == ["validation-leak"], done.stderr
        assert "preprocess_logits_for_metrics" in report.findings[0].help
        assert "preprocess_logits_for_metrics" in report.death.help[0]
    else:
        assert (done.returncode, report.findings) == (0, []), done.stderr


def test_on_limit_stop_leaves_a_checkpoint():
    done = fine_tune({"rows": 120, "guard": {"on_limit": "stop"}}, leaky="1")
    (state,) = Path("out").glob("memguard-*/checkpoint-*/trainer_state.json")
    assert json.loads(state.read_text())["global_step"] == result(done)[1] < 120
    assert str(state.parent) in done.stderr


@pytest.mark.slow
def test_a_run_that_would_die_in_an_evaluation_is_saved_first():
    job = {"rows": 120, "held_out": 120, "leaks_in_evaluation": True, "guard": {"on_limit": "stop"}}
    job["arguments"] = {"eval_strategy": "steps", "eval_steps": 5, "per_device_eval_batch_size": 1}
    assert result(fine_tune(job, leaky="1"))[1] == 5
    assert list(Path("out").glob("memguard-*/checkpoint-5/trainer_state.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [{"rows": 100, "masks": True}, {"rows": 10, "arguments": {"num_train_epochs": 10, **BEST}}],
    ids=["inside an epoch", "with a best checkpoint"],
)
def test_a_restart_ends_with_the_same_weights(job):
    job = {**job, "guard": {"on_limit": "restart"}}
    done = fine_tune(job, leaky="1")
    assert done.returncode == 75, done.stderr[-3000:]
    for _ in range(3):
        done = fine_tune(job, leaky="1") if done.returncode == 75 else done
    assert result(done) == result(fine_tune(job, folder="unbroken"))


@pytest.mark.slow
def test_two_ranks_stop_together():
    job = {"leak": "step", "rows": 400, "guard": {"on_leak": "stop"}}
    job["arguments"] = {"ddp_backend": "gloo"}
    ranks = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    ranks += ("--local-addr=127.0.0.1",)
    done = run_python(*ranks, SCRIPT, json.dumps(job), MEMGUARD_RUN_DIR=str(Path("run").absolute()))
    assert result(done)[1] < 200
    report = memguard.load_report("run")
    assert ([f.ranks for f in report.findings], report.outcome) == ([(0, 1)], "stopped")
