"""Each example, run as a user would run it."""

import os
import re
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest

from tests.programs import KERAS, ROOT, TORCH, TRANSFORMERS, run_python

EXAMPLES = ROOT / "examples"


def needs(*libraries):
    missing = [name for name in libraries if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


needs_keras = needs("keras", os.environ["KERAS_BACKEND"])


def run_example(name, preload=TORCH, **variables):
    done = run_python(EXAMPLES / name, preload=preload, **variables)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def leaking_line(name):
    """``file:line`` of the statement that an example marks as its leak."""
    lines = (EXAMPLES / name).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if "# the leak" in line]
    return f"{name}:{number}"


def diagnoses(text):
    """The kind, the holder and the line of each finding that is printed in full."""
    return re.findall(r"memguard: ([a-z-]+): (\S+) gr[oe]w.*\n +where +\S*?(\w+\.py:\d+)", text)


def table(text, row):
    """The columns of numbers in the lines that match ``row``."""
    rows = re.findall(row, text, re.MULTILINE)
    return [[float(cell) for cell in column] for column in zip(*rows, strict=True)]


def test_every_example_is_run_here():
    source = Path(__file__).read_text()

    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in source] == []


@needs("lightning", "sklearn")
@pytest.mark.slow
@pytest.mark.recent_torch
class TestDemo:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        return tmp_path_factory.mktemp("demo")

    @pytest.fixture(scope="class")
    @staticmethod
    def demo(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            return run_example("demo.py")

    def test_it_names_the_leak_and_nothing_else(self, demo):
        leak = ("validation-leak", "model.val_features", leaking_line("demo.py"))

        assert set(diagnoses(demo.stderr)) == {leak}
        assert re.findall(r"memguard: 1 leak (\w+)", demo.stderr) == ["confirmed", "fixed"]

    def test_memory_climbs_without_the_fix_and_goes_flat_with_it(self, demo):
        leaking, fixed = table(demo.stdout, r"^ +\d+ +(-?[\d.]+)[ #]+(-?[\d.]+)[ #]*$")

        assert all(after - before > 5 for before, after in pairwise(leaking))
        assert max(fixed[-6:]) - min(fixed[-6:]) < 2
        assert fixed[-1] < leaking[1]

    @pytest.mark.parametrize("what", ["weights", "kept values"])
    def test_the_fix_changes_no_number(self, demo, what):
        [(leaking, fixed)] = re.findall(rf"{what} +([0-9a-f]+) +([0-9a-f]+)\n", demo.stdout)

        assert leaking == fixed

    def test_the_model_learns(self, demo):
        [leaking], [fixed] = table(demo.stdout, r"^ +accuracy +([\d.]+)% +([\d.]+)%")

        assert leaking == fixed > 90

    @pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
    def test_it_explains_a_death_and_the_advice_works(self, demo):
        assert (EXAMPLES / "long_batch.py").name in demo.stdout
        assert "out of memory on cpu: this batch is larger than any before" in demo.stdout
        assert re.search(r"long_batch.py:\d+, in forward, in model.attention", demo.stdout)
        assert demo.stdout.endswith("trained on all 152 documents\n")

    def test_only_memguard_writes_to_standard_error(self, demo):
        lines = demo.stderr.splitlines()

        assert [line for line in lines if not line.startswith(("memguard: ", "  "))] == []

    @pytest.mark.usefixtures("demo")
    def test_it_leaves_no_file(self, folder):
        assert list(folder.iterdir()) == []


@pytest.mark.slow
@needs("lightning")
def test_lightning_fit_names_the_validation_outputs():
    done = run_example("lightning_fit.py")

    line = leaking_line("lightning_fit.py")
    assert diagnoses(done.stderr) == [("validation-leak", "model.val_outputs", line)]
    assert re.search(rf"model\.val_outputs holds [\d,]+ bytes; see \S*{line}", done.stdout)


@needs_keras
@pytest.mark.slow
def test_keras_fit_names_the_other_callback():
    done = run_example("keras_fit.py", KERAS)

    line = leaking_line("keras_fit.py")
    assert diagnoses(done.stderr) == [("holder-growth", "Preview.predictions", line)]
    assert re.search(rf"Preview\.predictions holds [\d,]+ bytes; see \S*{line}", done.stdout)


@needs("lightning")
def test_from_yaml_drops_the_outputs():
    done = run_example("from_yaml.py")

    assert re.search(r"model\.val_outputs grew .* \(fixed\)", done.stdout)
    assert "drop freed" in done.stdout


@needs("torch")
def test_plain_loop_names_the_losses_that_keep_their_graphs():
    done = run_example("plain_loop.py")

    line = leaking_line("plain_loop.py")
    assert diagnoses(done.stdout) == [("graph-retained", "val_losses", line)]
    assert "during validation" in done.stdout


@needs("transformers", "accelerate")
@pytest.mark.slow
def test_transformers_fit_names_the_logits():
    done = run_example("transformers_fit.py", TRANSFORMERS)

    line = leaking_line("transformers_fit.py")
    assert diagnoses(done.stderr) == [("validation-leak", "all_logits", line)]


@needs("torch")
@pytest.mark.slow
def test_unedited_loop_is_guarded_by_the_command():
    done = run_python("-m", "memguard", "run", EXAMPLES / "unedited_loop.py")

    line = leaking_line("unedited_loop.py")
    assert diagnoses(done.stderr) == [("validation-leak", "predictions", line)]


@needs("keras", "jax")
@pytest.mark.slow
def test_fresh_process_gives_each_fit_a_process_and_keeps_the_parent_flat():
    done = run_example("fresh_process.py", (), KERAS_BACKEND="jax")  # the quickest to import

    size = r"process (\d+) holds ([\d.]+) MiB"
    children, child_sizes, parents, parent_sizes = table(done.stdout, f"fit {size}, parent {size}")
    assert len(set(children) - set(parents)) == len(children) > 1
    assert max(parent_sizes) - min(parent_sizes) < 1
    assert max(parent_sizes) < min(child_sizes) / 4
    assert done.stderr.count("memguard: no leak found") == len(children)


@pytest.mark.slow
@needs("lightning")
def test_a_users_leaking_test_does_not_fail_their_next_one():
    arguments = "-v", "-p", "no:cacheprovider", EXAMPLES / "test_no_leak.py"
    done = run_python("-m", "pytest", *arguments, preload=TORCH, late={"PYTEST_ADDOPTS": ""})

    assert re.findall(r"::(\w+) ([A-Z]+)", done.stdout) == [
        ("test_the_old_model_is_caught", "PASSED"),
        ("test_the_fixed_model_does_not_leak", "PASSED"),
    ], done.stdout[-4000:]


@needs("lightning", "optuna")
class TestOptunaSearch:
    @pytest.fixture(scope="class")
    @staticmethod
    def search(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("optuna"))
            return run_example("optuna_search.py")

    def test_it_names_the_dict_of_models(self, search):
        line = leaking_line("optuna_search.py")

        assert diagnoses(search.stdout) == [("fit-leftover", "models", line)]
        assert "over 8 fits" in search.stdout

    def test_lightnings_log_level_is_still_the_users_to_set(self, search):
        """Whichever Lightning package is imported last takes over the messages of both."""
        assert "GPU available" not in search.stderr


@needs_keras
@needs("keras_tuner")
@pytest.mark.slow
def test_keras_tuner_search_is_reported_by_the_users_own_callback():
    done = run_example("keras_tuner_search.py", KERAS)

    [(kind, holder, line)] = diagnoses(done.stdout)
    assert (kind, line) == ("fit-leftover", leaking_line("keras_tuner_search.py"))
    assert holder.endswith("tuner.hypermodel.histories")
    assert "over 8 fits" in done.stdout


@pytest.mark.slow
@needs("torch")
def test_reversible_depth_shows_only_reversible_activations_staying_flat():
    done = run_example("reversible_depth.py")

    parameters, ordinary, reversible = table(done.stdout, r"^ +\d+" + r" +([\d.]+)" * 3 + "$")
    assert parameters[-1] > 5 * parameters[0]
    assert ordinary[-1] > 5 * ordinary[0]
    assert len(set(reversible)) == 1


@needs("lightning")
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_restart_finishes_a_leak_of_twice_its_room_with_the_same_weights():
    printed = run_example("restart.py", preload=()).stdout

    first, second = re.findall(r"weights (\w{12})$", printed, re.MULTILINE)
    assert first == second
    assert re.search(r"^leak +MemoryError", printed, re.MULTILINE)
    assert re.search(r"1 leak confirmed in 20 epochs, with \d restarts", printed)
