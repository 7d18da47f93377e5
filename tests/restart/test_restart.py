"""Runs that leak more than their limit, and finish with the weights of one that does not leak."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import memguard
from memguard.reporting.log import folders
from tests.programs import KERAS, ROOT, TORCH, result_of, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")

LIGHTNING, KERAS_RUN, LOOP, CHECKPOINTED = (
    Path(__file__).with_name(f"{name}_run.py")
    for name in ("lightning", "keras", "loop", "checkpointed")
)
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
RELEASE = "6b643fe"  # 0.2.0
SAME = "it ends with the same weights"


@pytest.fixture(autouse=True)
def _needs_lightning():
    pytest.importorskip("tests.lightning.tiny")


def once(script, job, leaky="1", folder="run", backend="tensorflow", **variables):
    preload = KERAS if script == KERAS_RUN else TORCH
    late = {"LEAKY": leaky, "MEMGUARD_RUN_DIR": folder, **variables}
    return run_python(script, json.dumps(job), preload=preload, late=late, KERAS_BACKEND=backend)


def to_the_end(script, job, **options):
    """As an engine that starts it again on status 75 would. Returns the last process."""
    for _ in range(6):
        if (done := once(script, job, **options)).returncode != 75:
            assert done.returncode == 0, done.stderr[-3000:]
            return done
    raise AssertionError("it never ends")


def result(done):
    return json.loads(done.stdout.splitlines()[-1])


def unbroken(script, job, **options):
    return result(to_the_end(script, job, leaky="", folder="", **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        {},
        {"trainer": {"max_epochs": -1, "max_steps": 85, "accumulate_grad_batches": 1}},
        {"generator": True, "data": {"num_workers": 1}},
        {"trainer": {"val_check_interval": 0.5, "accumulate_grad_batches": 3}, "batches": 20},
        {"batches": 70, "trainer": {"max_epochs": 2}, "noisy": {}},
        {"batches": 45, "trainer": {"max_epochs": 3}, "noisy": PERSISTENT},
        {"stream": True, "trainer": {"max_epochs": 1}},
        {"finder": True},
    ],
    ids=["plain", "max_steps", "worker", "accumulation", "long", "persistent", "stream", "finder"],
)
def test_lightning_ends_with_the_same_weights_early_stop_and_best_checkpoint(job):
    job = {"guard": True, **job}
    done = to_the_end(LIGHTNING, job)
    assert result(done) == unbroken(LIGHTNING, job)
    assert SAME in done.stderr
    assert "no leak found" not in done.stderr
    assert not list(Path("run").glob("restart*"))
    assert not Path("crashed").exists()
    report = memguard.load_report("run")
    kinds = [finding.kind for finding in report.findings]
    assert (kinds, report.outcome) == (["native-growth"], "finished")
    said = re.match(r"memguard: \d leaks? confirmed in (\d+) epochs?, with \d restart", str(report))
    if (planned := job.get("trainer", {}).get("max_epochs", -1)) > 0:
        assert int(said[1]) == planned  # one that a restart cut in two counts once
    assert said


@pytest.mark.slow
def test_a_later_fit_stops_and_says_why():
    done = once(LIGHTNING, {"guard": True, "earlier": True})
    assert done.returncode == 0
    assert "not restarting: running the script again would repeat its earlier fits" in done.stderr
    assert list(Path().rglob("memguard-*.ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [{}, {"devices": 2, "strategy": "ddp"}], ids=["one", "ddp"])
def test_memguard_run_relaunches_an_unedited_script(trainer):
    Path("settings.yaml").write_text("on_limit: restart")
    job = {"trainer": trainer, "batches": 20 if trainer else 10, "room": 320}
    command = "-m", "memguard", "run", "--config", "settings.yaml", LIGHTNING, json.dumps(job)
    assert result_of(*command, LEAKY="1") == unbroken(LIGHTNING, job)
    assert "restart" in repr(memguard.load_report("memguard_logs"))


@pytest.mark.slow
def test_torchrun_relaunches_all_ranks():
    job = {"guard": True, "trainer": {"devices": 2, "strategy": "ddp"}, "batches": 20, "room": 320}
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    options = "--nproc-per-node=2", "--max-restarts=5"
    variables = {"LEAKY": "1", "MEMGUARD_RUN_DIR": "run", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    done = result_of(*launcher, *options, LIGHTNING, json.dumps(job), **variables)
    assert done == unbroken(LIGHTNING, job)
    assert "restart" in repr(memguard.load_report("run"))


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
@pytest.mark.slow
def test_keras_ends_with_the_same_weights_history_and_log(backend):
    pytest.importorskip(backend)
    done = to_the_end(KERAS_RUN, {}, backend=backend)
    assert result(done) == unbroken(KERAS_RUN, {}, backend=backend)
    assert SAME in done.stderr


@pytest.mark.slow
def test_a_loop_with_unlisted_state_ends_with_the_same_weights_and_one_report():
    job = {"state": 0, "thaws": True}
    assert result(to_the_end(LOOP, job)) == [unbroken(LOOP, job)[0], "finished", 1]


def test_an_epoch_that_would_be_repeated_for_ever_ends_in_a_stop():
    done = once(LOOP, {"batches": 200})
    assert result(done)[1] == "stopped"
    assert "not restarting: no epoch has ended" in done.stderr
    (checkpoint,) = Path("run").glob("memguard-*.pt")
    assert "last_epoch" in pytest.importorskip("torch").load(checkpoint)["state"][0]


@pytest.mark.slow
@pytest.mark.parametrize("script", [LOOP, KERAS_RUN, CHECKPOINTED], ids=lambda path: path.stem)
def test_a_point_that_the_last_release_left_is_resumed(script):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "src"], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "x"], input=archive.stdout, check=True)
    release = {"PYTHONPATH": f"{Path('src').absolute()}:{ROOT}", "MEMGUARD_RUN_DIR": "run"}
    assert run_python(script, "{}", LEAKY="1", **release).returncode == 75
    done = once(script, {}, leaky="")
    assert "restart 1 resumed" in done.stderr
    assert "0.2.0 saved none of the program's own state" in done.stderr
    # The release may repeat a part of an epoch, and then its doubt is passed on.
    is_same = result(done)[0] == unbroken(script, {})[0]
    assert is_same != ("in the middle of an epoch" in done.stderr)


@pytest.mark.slow
def test_the_restart_of_another_command_is_neither_resumed_nor_overwritten():
    assert once(LOOP, {}).returncode == 75
    point = Path("run/restart.json").read_text()
    other = once(LOOP, {"other": 1})
    assert "is not this run" in other.stderr
    assert "resumed in epoch" not in other.stderr
    assert (result(other)[1], Path("run/restart.json").read_text()) == ("stopped", point)


@pytest.mark.slow
def test_with_no_folder_given_it_says_how_to_resume_and_a_new_run_starts_afresh():
    first = once(LOOP, {}, folder="")
    (folder,) = re.findall(r"again with MEMGUARD_RUN_DIR=(\S+)", first.stderr)
    assert "resumed in epoch" not in once(LOOP, {}, folder="").stderr
    assert result(to_the_end(LOOP, {}, folder=folder))[0] == unbroken(LOOP, {})[0]


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"SLURM_STEP_NUM_TASKS": "8"}, "slurm-7-0"),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_RESTART_COUNT": "2"}, "slurm-7-0-requeue2"),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "8"}, None),
    ],
    ids=["the tasks of a step", "after a requeue", "a shell"],
)
def test_folders_under_slurm(variables, name, monkeypatch):
    for variable, value in {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", **variables}.items():
        monkeypatch.setenv(variable, value)
    assert folders.slurm_name() == name
