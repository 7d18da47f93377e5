"""What every framework's restart shares, with a stand-in for the framework."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from memguard import MemGuardError
from memguard.integrations.restart import files
from memguard.integrations.restart.inventory import Scope
from memguard.integrations.restart.point import read_point
from memguard.integrations.restart.restarter import Restarter, SaveError

FIT = SimpleNamespace(
    progress=(3, 0),
    scope=lambda: Scope({}, with_variables=False),
    settings=dict,
    difference=lambda: None,
    doubts=list,
    read_ahead=list,
    save=lambda folder: "extras",
)


def begun(ranks=1):
    restarter = Restarter(0, ranks)
    restarter.find_point()
    return restarter, restarter.begin(FIT)


@pytest.fixture(autouse=True)
def _first_fit_of_a_run(monkeypatch):
    monkeypatch.setenv("MEMGUARD_RUN_DIR", "run")
    monkeypatch.setattr(Restarter, "fits_ended", 0)
    monkeypatch.setattr(files, "journal", type(files.journal)())
    monkeypatch.setattr("memguard.integrations.restart.sources.user_modules", list)
    monkeypatch.setattr("threading.main_thread", threading.current_thread)
    monkeypatch.setattr("__main__.__file__", "train.py", raising=False)


def test_a_failure_on_another_rank_leaves_the_last_restart_whole():
    begun(ranks=2)[0].save(FIT, None, bool)
    second, _ = begun(ranks=2)
    votes = iter([False] * 5 + [True])  # once the checkpoint is written
    with pytest.raises(SaveError, match="another rank"):
        second.save(FIT, None, lambda failed: next(votes))
    assert read_point(Path("run")) == second.point
    assert sorted(path.name for path in Path("run").iterdir()) == ["restart-1", "restart.json"]
    assert begun(ranks=2)[1].extras == "extras"


def test_a_later_checkpoint_of_the_program_s_own_beats_the_point():
    begun()[0].save(FIT, None, bool)
    restarter = Restarter()
    restarter.find_point()
    assert restarter.begin(SimpleNamespace(**vars(FIT) | {"progress": (4, 0)})) is None
    assert "own checkpoint" in restarter.likeness()


def test_a_process_that_had_no_room_before_it_trained_is_not_restarted():
    restarter, _ = begun()
    later = SimpleNamespace(progress=(9, 0))
    assert restarter.futility(later) is None
    restarter.announce(SimpleNamespace(headroom=0))
    assert "over its limit before it trained" in restarter.futility(later)


def test_tasks_of_slurm_that_train_apart_never_resume(monkeypatch):
    begun()[0].save(FIT, None, bool)
    assert Restarter().find_point()
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert Restarter().find_point() is None


@pytest.mark.parametrize("content", ["", "[]", '{"epochs": [1]}'])
def test_a_damaged_point_is_an_error_that_names_it(content):
    Path("run").mkdir()
    Path("run/restart.json").write_text(content)
    with pytest.raises(MemGuardError, match=r"cannot resume from .*restart\.json"):
        Restarter().find_point()
