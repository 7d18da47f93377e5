"""The callback on every backend, and in ``tf_keras``. The fits are in ``scenarios.py``."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from memguard.records.units import MIB
from tests.programs import KERAS, first_only, result_of

KEEPERS_LINE = 'self.kept.append(np.full(2**18, len(self.kept), "float32"))'


@pytest.fixture(
    scope="module",
    params=first_only("keras tensorflow", "keras torch", "keras jax", "tf_keras tensorflow"),
)
def scenario(request, tmp_path_factory):
    package, backend = request.param.split()
    if not all(map(find_spec, (package, backend))):
        pytest.skip(f"needs {package} and {backend}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("keras"))
        program = Path(__file__).with_name("scenarios.py")
        outcomes = result_of(program, package, preload=KERAS, KERAS_BACKEND=backend)

    def result(name):
        if "must be 1 with the PyTorch backend" in outcomes[name].get("error", ""):
            pytest.skip("this Keras cannot group steps on torch")
        assert "error" not in outcomes[name], outcomes[name]["error"]
        return outcomes[name]["result"]

    return result


def test_a_healthy_run_is_quiet_unchanged_and_lets_its_model_go(scenario):
    assert scenario("healthy") == {
        "said": 0,
        "same": True,
        "collected": True,
        "parameters": 4 * (8 * 16 + 16 + 16 + 1),
        "optimizer_state": pytest.approx(8 * (8 * 16 + 16 + 16 + 1), abs=16),
        "copies": ["MemGuard", "MemGuard"],
    }


@pytest.mark.parametrize(
    ("name", "rate"), [("validation", 2 * MIB), ("grouped_steps", MIB), ("evaluations", 2 * MIB)]
)
def test_a_validation_leak_is_named(scenario, name, rate):
    assert scenario(name) == [
        {
            "what": ["validation-leak", "Keeper.kept", "validation"],
            "status": "confirmed",
            "line": KEEPERS_LINE,
            "rate": pytest.approx(rate, rel=0.01),
        }
    ]


def test_predict_is_watched(scenario):
    (finding,) = scenario("predictions")
    assert finding["line"].startswith("kept.append(")


def test_a_later_callbacks_clean_up_is_seen(scenario):
    assert scenario("cleaned_up_by_a_later_callback") == []


def test_spill_keeps_every_value(scenario):
    result = scenario("spilled")
    assert [finding["status"] for finding in result["findings"]] == ["fixed"]
    assert result["values"] == list(range(20))


def test_drop_reaches_a_tracked_list(scenario):
    result = scenario("dropped_from_a_tracked_list")
    (finding,) = result["findings"]
    assert (finding["what"][1], finding["status"]) == ("model.outputs_seen", "fixed")
    assert result["left"] == 1


def test_on_leak_stop(scenario):
    result = scenario("stopped")
    assert result["outcome"] == "stopped"
    # Of 50. Four is the earliest, and a slow machine can afford fewer looks.
    assert 4 <= result["epochs"] < 20


def test_on_limit_stop_saves_the_final_weights_while_there_is_room(scenario):
    assert scenario("out_of_room_in_validation") == {"has_room": True, "same": True}


def test_on_leak_raise_leaves_model_and_callback_usable(scenario):
    assert scenario("raised") == {"holders": ["Keeper.kept"], "next": 8}


def test_metrics_add_columns_and_change_none(scenario):
    result = scenario("metrics")
    assert (result["unchanged"], result["history"]) == (True, 3)
    assert len(result["columns"]) == 5
    assert all(column.startswith("memguard/") for column in result["columns"])


def test_asynchronous_dispatch_stays_as_it_is(scenario):
    bare, guarded = scenario("asynchronous_dispatch")
    assert guarded == bare
