"""How a checkpoint is written, what that costs, and which one a resume takes."""

import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from memguard.durable import drafted
from memguard.integrations import checkpoints
from memguard.integrations.restart import files


def test_a_write_that_fails_leaves_what_was_there_and_no_draft():
    def write(content, failure=None):
        with drafted(Path("state")) as draft:
            draft.mkdir()
            (draft / "weights").write_text(content)
            if failure:
                raise failure

    write("first")
    write("second")
    with pytest.raises(OSError, match="full"):
        write("third", OSError("full"))
    assert list(map(str, Path().rglob("*"))) == ["state", str(Path("state/weights"))]
    assert Path("state/weights").read_text() == "second"


def test_a_save_needs_one_tensor_on_the_host_and_one_sharded_unit_on_its_device():
    nn = pytest.importorskip("torch").nn
    unit = type("FSDPModule", (nn.Sequential,), {})
    layers = [nn.Linear(10, width, bias=False, device="meta") for width in (10, 20, 25)]
    model = unit(layers[0], layers[1], unit(layers[2]))
    assert checkpoints.largest_tensor(model) == {"cpu": 4 * 250}
    assert checkpoints.largest_unit(model, ranks=2) == {"meta": 3 * 4 * 300}  # with Adam's state


@pytest.mark.slow
def test_hugging_face_resumes_from_the_later_of_the_point_and_its_own_checkpoint():
    resume = pytest.importorskip("memguard.transformers.resume")
    for folder, step in (("point", 80), ("out", 70), ("out", 110)):
        (checkpoint := Path(folder, f"checkpoint-{step}")).mkdir(parents=True)
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    given = None, "out/checkpoint-70", True
    chosen = [Path(resume.later_checkpoint(Path("point"), each, "out")).name for each in given]
    assert chosen == ["checkpoint-80", "checkpoint-80", "checkpoint-110"]


def test_a_method_that_the_program_patched_onto_a_loop_runs_and_outlasts_a_restart_s_wait():
    internals = pytest.importorskip("memguard.lightning.internals")
    calls = []
    loop = SimpleNamespace(advance=(theirs := lambda: calls.append("theirs")))
    trainer = SimpleNamespace(fit_loop=SimpleNamespace(epoch_loop=loop))
    internals.before_next_batch(trainer, lambda: calls.append("replaced"))
    internals.before_next_batch(trainer, lambda: calls.append("ours"))
    loop.advance()
    internals.before_next_batch(trainer, lambda: calls.append("cancelled"))
    for _ in range(2):
        internals.cancel_waiting(trainer)
    assert (calls, loop.advance) == (["ours", "theirs"], theirs)


@pytest.mark.parametrize(
    ("command", "looked_at"),
    [("find out -name a", []), ("find out -delete", ["a"]), ("rm -r out", ["a"])],
)
def test_what_a_command_may_destroy_is_set_aside_as_far_as_it_can_be_entered(
    monkeypatch, command, looked_at
):
    Path("out/locked").mkdir(parents=True)
    for name in ("out/a", "out/locked/b"):
        Path(name).touch()
    monkeypatch.setattr(files.journal, "run", Path("run").absolute())
    monkeypatch.setattr(files.journal, "fitting", [[0, math.inf]])
    monkeypatch.setattr(os, "access", lambda path, _: "locked" not in path)  # root may enter any
    files._on_command(command)
    assert [path.name for path in Path("run").rglob("*") if path.is_file()] == looked_at
