"""Ranks of a plain loop agree on whatever their group serves, and never fail for trying."""

from types import SimpleNamespace

import pytest

import memguard
from memguard.integrations.ranks import voting_device
from tests.programs import TORCH, result_of, write_program

torch = pytest.importorskip("torch")

TWO_RANKS = """
    import json, os, torch, memguard

    def rank(index):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        meeting, kept = f"file://{os.getcwd()}/meeting", []
        with memguard.watch(torch.nn.Linear(2, 2), on_leak="stop", log_dir=None) as guard:
            torch.distributed.init_process_group(init_method=meeting, rank=index, world_size=2)
            for epoch in guard.epochs(range(50)):
                kept.append(torch.ones(index * 2**18))
            torch.distributed.destroy_process_group()
        results.put(len(kept))

    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    print(json.dumps([results.get(), results.get()]))
"""


def test_a_group_with_no_backend_named_stops_together():
    first, second = result_of(write_program(TWO_RANKS), preload=TORCH)
    assert first == second < 50


@pytest.mark.parametrize(
    ("config", "bound", "device"),
    [
        ("cpu:gloo,cuda:nccl", "cuda:3", "cpu"),
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("meta:nccl", None, "meta"),  # where the model is
        ("xpu:xccl", None, "xpu"),
    ],
)
def test_the_device_to_vote_on(config, bound, device):
    world = SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound))
    distributed = SimpleNamespace(get_backend_config=lambda: config, group=world)
    stand_in = SimpleNamespace(distributed=distributed, nn=torch.nn)
    assert str(voting_device(stand_in, torch.nn.Linear(2, 2, device="meta"))) == device


def test_a_collective_that_fails_warns_once_and_halts_no_rank_alone(monkeypatch, recwarn):
    monkeypatch.delenv("MEMGUARD_STRICT")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    kept = []
    with memguard.watch(None, on_leak="stop", log_dir=None) as guard:
        for _ in guard.epochs(range(12)):
            kept.append(torch.ones(2**18))
    (warning,) = [w for w in recwarn if w.category is memguard.MemGuardWarning]
    assert "agreeing with the other ranks failed" in str(warning.message)
    assert len(kept) == 12
