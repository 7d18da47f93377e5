"""Two real gloo processes on loopback. A hang shows as a timeout."""

import json
import socket
from pathlib import Path

import pytest

import memguard
from tests.lightning.tiny import torch
from tests.programs import TORCH, result_of, run_python

PROGRAM = Path(__file__).with_name("two_ranks.py")
STEPS = 20 * 4


def run(strategy="ddp", **job):
    return result_of(PROGRAM, json.dumps({"strategy": strategy, **job}), preload=TORCH)


def notes():
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.slow
def test_each_rank_logs_and_watching_adds_no_collective():
    assert run(leaking=[1], options={"log_dir": "logs"}) == [["model.kept", [1]]]
    (folder,) = Path("logs").iterdir()
    assert len(list(folder.glob("*.jsonl"))) == 2
    assert "on rank 1" in str(memguard.load_report(folder))
    watched = notes()
    assert run(leaking=[1], options={"enabled": False}) == []
    assert notes() == watched


@pytest.mark.slow
def test_after_spawn_the_parent_reports_a_shared_cause_once():
    assert run("ddp_spawn", leaking=[0, 1], options={"log_dir": None}) == [["model.kept", [0, 1]]]


@pytest.mark.slow
def test_under_torchrun_one_ranks_leak_stops_both():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    job = {"strategy": "ddp", "leaking": [1], "options": {"on_leak": "stop"}}
    assert result_of(*launcher, PROGRAM, json.dumps(job)) == [["model.kept", [1]]]
    assert [note["steps"] for note in notes()] == [25, 25]


@pytest.mark.slow
def test_one_ranks_leak_raises_on_both_even_if_the_others_guard_has_failed():
    job = {"strategy": "ddp", "leaking": [1], "broken": [0], "options": {"on_leak": "raise"}}
    assert "watching failed" in run_python(PROGRAM, json.dumps(job), preload=TORCH).stderr
    assert [(note["ending"], note["steps"]) for note in notes()] == [("raised", 25)] * 2


@pytest.mark.slow
def test_one_ranks_limit_stops_both_with_one_checkpoint():
    run(leaking=[1], mebibytes=40, room=700, options={"on_limit": "stop"})
    first, second = (note["steps"] for note in notes())
    (path,) = Path().glob("memguard-*.ckpt")
    assert first == second == torch.load(path, weights_only=True)["global_step"] < STEPS


@pytest.mark.slow
@pytest.mark.recent_torch
def test_fsdp2_is_watched_and_stopped_with_a_whole_checkpoint():
    options = {"on_limit": "stop", "log_dir": "logs"}
    assert run("fsdp2", leaking=[1], mebibytes=40, room=700, options=options) == [
        ["model.kept", [1]]
    ]
    first, second = (note["steps"] for note in notes())
    (path,) = Path().glob("memguard-*.ckpt")
    assert first == second < STEPS
    assert torch.load(path, weights_only=False)["state_dict"]["net.0.weight"].shape == (32, 8)
