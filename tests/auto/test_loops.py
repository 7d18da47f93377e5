"""Loops that mark nothing, below ``memguard run`` or inside ``watch``."""

import sys
from pathlib import Path

import pytest

import memguard
from tests.cli.launch import memguard_run, run, write_script
from tests.findings import the_finding, what
from tests.programs import TORCH, first_only, run_python

torch = pytest.importorskip("torch")

LOOPS = Path(__file__).with_name("loops.py")
SHAPES = first_only(
    pytest.param("local_variable", "answers", "validation", "8 epochs"),
    ("two_optimizers", "kept", "train", "8 epochs"),
    ("no_loader", "kept", "validation", "1 epoch"),
    ("new_loaders_and_accumulation", "kept", "validation", "8 epochs"),
    ("folds", "kept", None, "8 epochs over 8 fits"),
    ("on_a_thread", "kept", "train", "8 epochs"),
    ("accelerate", "kept", "validation", "8 epochs"),
    ("fabric", "kept", "train", "8 epochs"),
    ("compiled", "kept", "train", "8 epochs"),
)


def follow(*arguments, settings=""):
    Path("settings.yaml").write_text(settings)
    late = {"MEMGUARD_RUN_DIR": str(Path("run").absolute()), "MEMGUARD_CONFIG": "settings.yaml"}
    done = run_python(LOOPS, *arguments, preload=TORCH, late=late)
    assert "unguarded" not in done.stderr
    return done


@pytest.mark.parametrize(("shape", "holder", "phase", "extent"), SHAPES)
class TestShapes:
    def test_the_leak_is_named(self, shape, holder, phase, extent):
        done = follow(shape, "leaky")
        report = memguard.load_report("run")
        assert f"1 leak confirmed in {extent}\n" in str(report), done.stderr
        (finding,) = report.findings
        assert (finding.holder, finding.phase) == (holder, phase or finding.phase)

    def test_a_healthy_run_gets_a_first_line_and_a_last(self, shape, holder, phase, extent):
        done = follow(shape)
        said = [line for line in done.stderr.splitlines() if "memguard" in line]
        assert said[0] == "memguard: guarding a PyTorch loop (Sequential, Adam)"
        assert said[-1].startswith("memguard: no leak found"), done.stderr
        assert f"no leak found in {extent}" in str(memguard.load_report("run"))
        assert (done.returncode, memguard.load_report("run").outcome) == (0, "finished")


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
class TestLimits:
    def test_a_death_lists_the_local_variable(self):
        done = follow("out_of_memory")
        assert done.returncode == 1
        assert "hoard" in done.stderr.partition("memguard: out of memory")[2], done.stderr

    def test_a_restart_is_declined_at_the_start_and_the_state_is_saved(self):
        done = follow("out_of_memory", settings="on_limit: restart")
        assert "cannot be resumed" in done.stderr.partition("running out")[0]
        assert (done.returncode, memguard.load_report("run").outcome) == (1, "stopped")
        (path,) = Path("run").glob("*.pt")
        assert "0.weight" in torch.load(path)["model"]


@pytest.mark.slow
def test_a_compiled_optimizer_is_left_alone():
    assert follow("compiled_optimizer").stdout == "6\n"


def test_it_gives_way_to_watch():
    assert follow("watched").stderr.splitlines()[1:] == ["memguard: no leak found in 8 epochs"]


@pytest.mark.slow
def test_the_command_changes_no_output_weight_or_status(tmp_path):
    source = """
        import sys, torch
        torch.manual_seed(0)
        net, kept = torch.nn.Linear(8, 1), []
        optimizer = torch.optim.Adam(net.parameters())
        for epoch in range(8):
            for x in torch.utils.data.DataLoader(torch.randn(6, 8), shuffle=True, num_workers=1):
                net(x).sum().backward()
                optimizer.step()
                kept.append(torch.ones(2**17))
        print(net.weight.tolist(), torch.rand(1))
        sys.exit(3)
    """
    write_script(tmp_path, source)
    bare = run(tmp_path, sys.executable, "train.py")
    guarded = memguard_run(tmp_path, "--set", "fix=safe", "train.py")
    assert (guarded.returncode, guarded.stdout) == (3, bare.stdout)
    assert "1 leak fixed in 8 epochs" in guarded.stderr


def test_watch_follows_a_loop_that_marks_nothing_and_leaves_torch_as_it_was():
    net, outputs = torch.nn.Linear(8, 1), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    train, held_out = (torch.utils.data.DataLoader(torch.randn(n, 8)) for n in (6, 3))
    classes = torch.nn.Module, type(train), *type(iter(train)).__bases__
    before = [dict(vars(cls)) for cls in classes]
    with memguard.watch(net, optimizer, on_leak="stop") as guard:
        for _ in range(20):
            for x in train:
                net(x).sum().backward()
                optimizer.step()
            with torch.no_grad():
                outputs.extend(torch.ones(2**17) for _ in held_out)
    assert what(the_finding(guard)) == ("validation-leak", "outputs", "validation")
    assert guard.stopped
    assert len(outputs) < 20
    assert [dict(vars(cls)) for cls in classes] == before


def test_a_search_over_ever_larger_models_keeps_none_of_them():
    follow("ever_wider")
    report = memguard.load_report("run")
    assert [each.holder for each in (*report.findings, *report.notes) if each.holder] == []
    assert "in 9 epochs over 9 fits" in str(report)


def test_a_validations_only_batch_is_no_spike():
    follow("validates_in_one_batch")
    report = memguard.load_report("run")
    assert report.findings == []
    assert max(report.peaks, key=lambda peak: peak.bytes).phase == "validation"


def test_a_death_in_an_unmarked_validation_is_put_there():
    follow("dies_in_validation")
    assert memguard.load_report("run").death.phase == "validation"


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_predictions_that_a_comprehension_gathers_have_piled_up():
    follow("dies_gathering")
    death = memguard.load_report("run").death
    assert (death.cause, "comprehension" in death.headline) == ("kept", True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_search_that_keeps_its_optimizers_dies_of_those():
    follow("dies_in_a_search")
    death = memguard.load_report("run").death
    assert (death.cause, death.headline.split()[0]) == ("kept", "kept")
