"""What every framework's restart shares, with a stand-in for the framework."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from memguard import MemGuardError
from memguard.integrations.restart.point import read_point
from memguard.integrations.restart.restarter import Restarter

FIT = SimpleNamespace(epoch=3, doubts=list, save=lambda folder: "extras")


@pytest.fixture(autouse=True)
def _first_fit_of_a_run(monkeypatch):
    monkeypatch.setenv("MEMGUARD_RUN_DIR", "run")
    monkeypatch.setattr(Restarter, "fits_ended", 0)
    monkeypatch.setattr("threading.main_thread", threading.current_thread)
    monkeypatch.setattr("__main__.__file__", "train.py", raising=False)


def test_a_failure_on_another_rank_leaves_the_last_restart_whole():
    Restarter(0, 2).save(FIT, None, lambda failed: failed, may_fail=True)
    second = Restarter(0, 2)
    first = second.find_point()
    with pytest.raises(OSError, match="another rank"):
        second.save(FIT, None, lambda failed: True, may_fail=True)
    assert read_point(Path("run")) == first
    assert sorted(path.name for path in Path("run").iterdir()) == ["restart-1", "restart.json"]
    assert second.load()[0] == "extras"


def test_tasks_of_slurm_that_train_apart_never_resume(monkeypatch):
    Restarter().save(FIT, None, bool, may_fail=True)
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
