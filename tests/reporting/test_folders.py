"""Ranks on different nodes, which have different launchers, name the same folder."""

import itertools

import pytest

from memguard.reporting.log import folders


@pytest.fixture
def name_on(monkeypatch):
    def name(node, **variables):
        monkeypatch.setattr(folders, "stamp", lambda *_: node)
        monkeypatch.setattr(folders, "_distributed_runs", itertools.count(1))
        monkeypatch.delenv("SLURM_STEP_ID", raising=False)
        for variable, value in ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"} | variables).items():
            monkeypatch.setenv(variable, value)
        return folders.run_name(int(node != "first"), 2)

    return name


def test_the_first_name_in_the_process_groups_store_holds(name_on):
    distributed = pytest.importorskip("torch.distributed")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert [name_on("second"), name_on("first")] == ["second", "second"]
    finally:
        distributed.destroy_process_group()


def test_without_a_group_the_rendezvous_names_it(name_on):
    names = [name_on(node, TORCHELASTIC_RUN_ID="../job") for node in ("first", "second")]
    assert names[0] == names[1] != name_on("first", TORCHELASTIC_RUN_ID="another")
    assert "/" not in names[0]
    assert name_on("first", LOCAL_WORLD_SIZE="2") == "first"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}, (5, 8)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4)),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "LOCAL_RANK": "2"}, (2, 3)),
    ],
)
def test_a_rank_is_known_from_its_launcher(monkeypatch, variables, expected):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert folders.launched_ranks() == expected
