import copy
import pickle
from pathlib import Path

import pytest

from memguard.config import Config, resolve_config
from memguard.errors import ConfigError

SAFE = {"collect", "trim", "detach", "spill", "weaken"}


@pytest.fixture(autouse=True)
def no_file_in_the_environment(monkeypatch):
    monkeypatch.delenv("MEMGUARD_CONFIG", raising=False)


def test_by_default_memguard_only_watches():
    assert dict(resolve_config(None, {})) == {
        "fix": "off",
        "drop": (),
        "ignore": (),
        "on_leak": "warn",
        "on_limit": "warn",
        "memory_limit": "auto",
        "patience": 5,
        "min_growth": 262_144,
        "overhead": 0.01,
        "inspect_layers": False,
        "trace_native": False,
        "log_dir": "auto",
        "spill_dir": "auto",
        "metrics": False,
        "enabled": True,
    }


@pytest.mark.parametrize(
    ("option", "typed", "normal"),
    [
        ("fix", False, "off"),
        ("fix", [], "off"),
        ("fix", " SAFE ", "safe"),
        ("fix", "Trim", ("trim",)),
        ("fix", "trim, collect", ("collect", "trim")),
        ("fix", ["clear-session", "drop", "DROP"], ("drop", "clear_session")),
        ("drop", "Saver.state", ("Saver.state",)),
        ("drop", None, ()),
        ("drop", "\u201cmodel.outputs\u201d", ("model.outputs",)),
        ("drop", "net[*].{mean,var}, cache[(1, 2)]", ("net[*].{mean,var}", "cache[(1, 2)]")),
        *(
            ("drop", typed, ("x", "y['a, b]']"))
            for typed in (
                """["x", "y['a, b]']"]""",
                r"""('x', 'y[\'a, b]\']',)""",
                """{"x", "y['a, b]']"}""",
                """"x","y['a, b]']" """,
                "[ x, y['a, b]'] ]",
            )
        ),
        ("drop", "[]", ()),
        ("drop", "{a,b}", ("{a,b}",)),
        ("fix", "['trim']", ("trim",)),
        ("ignore", ["Retracing", "Cache"], ("retracing", "Cache")),
        ("ignore", "Validation-Leak", ("validation-leak",)),
        ("ignore", "seen['val-loss']", ("seen['val-loss']",)),
        ("on_leak", "Raise", "raise"),
        ("memory_limit", "AUTO", "auto"),
        ("memory_limit", "512MB", 512_000_000),
        ("memory_limit", "1.5 GiB", 1_610_612_736),
        ("memory_limit", "4gi", 4_294_967_296),
        ("memory_limit", "16G", 16_000_000_000),
        ("memory_limit", 2e9, 2_000_000_000),
        ("min_growth", "1e6", 1_000_000),
        ("min_growth", "1_000 bytes", 1_000),
        ("patience", "3", 3),
        ("patience", 3.0, 3),
        ("overhead", "0.5 %", 0.005),
        ("overhead", "100%", 1.0),
        ("overhead", 1e-5, 0.00001),
        ("metrics", "Yes", True),
        ("enabled", 0, False),
        ("log_dir", "Auto", "auto"),
        ("log_dir", None, None),
        ("log_dir", False, None),
        ("log_dir", Path("auto"), Path("auto")),
        ("spill_dir", "~/Spill", Path.home() / "Spill"),
    ],
)
def test_a_value_has_one_normal_form(option, typed, normal):
    config = Config(**{option: typed})
    assert getattr(config, option) == normal
    assert type(getattr(config, option)) is type(normal)
    assert resolve_config(config, {}) == config


@pytest.mark.parametrize(
    ("option", "typed", "advice"),
    [
        ("fix", "agressive", "Did you mean 'aggressive'?"),
        ("fix", ["trim", "colect"], "Did you mean 'collect'?"),
        ("fix", ["safe", "drop"], "or else a list from collect"),
        ("fix", True, "expected off, safe or aggressive"),
        ("drop", True, "a list of names"),
        ("drop", "true", "a list of names"),
        ("drop", [1], "a list of names"),
        ("drop", {"model": 1}, "a list of names"),
        ("drop", "validation-leak", "not a holder pattern"),
        ("ignore", "validaton-leak", "Did you mean 'validation-leak'?"),
        ("on_leak", "rase", "Did you mean 'raise'?"),
        ("on_limit", "raise", "expected warn, stop or restart"),
        ("memory_limit", "atuo", "Did you mean 'auto'?"),
        ("memory_limit", "4 GiBs", "Did you mean 'GiB'?"),
        ("memory_limit", "1,500 MB", "no comma"),
        ("memory_limit", 16, "a bare number is bytes"),
        ("min_growth", -1, "expected a size"),
        ("min_growth", float("nan"), "expected a size"),
        ("min_growth", "1e999", "expected a size"),
        ("min_growth", True, "expected a size"),
        ("patience", 1, "2 or more"),
        ("patience", 2.5, "a whole number"),
        ("overhead", 1, "1% or 100%"),
        ("overhead", 5, "such as 1% or 0.01"),
        ("overhead", "0%", "above 0"),
        ("metrics", "flase", "Did you mean 'false'?"),
        ("log_dir", True, "path of a folder"),
        ("spill_dir", None, "path of a folder"),
    ],
)
def test_a_bad_value_is_refused_with_option_value_and_advice(option, typed, advice):
    with pytest.raises(ConfigError) as refusal:
        Config(**{option: typed})
    assert str(refusal.value).startswith(f"{option} cannot be {typed!r}: ")
    assert advice in str(refusal.value)


def test_an_unknown_option_is_refused_with_the_nearest_one():
    with pytest.raises(ConfigError, match=r"'patients'.*Did you mean 'patience'\?"):
        Config(patients=3)


@pytest.mark.parametrize(
    ("fix", "names"),
    [
        ("off", set()),
        ("safe", SAFE),
        ("aggressive", SAFE | {"drop", "clear_session"}),
        (["detach", "drop"], {"detach", "drop"}),
    ],
)
def test_fix_names_the_enabled_fixes(fix, names):
    assert Config(fix=fix).fixes == names


def test_a_config_is_an_immutable_value():
    config = Config(fix=["trim"], drop=["model.outputs"], log_dir="logs")
    assert {config, pickle.loads(pickle.dumps(config)), copy.deepcopy(config)} == {config}
    with pytest.raises(ValueError, match="frozen"):
        config.patience = 9


@pytest.mark.parametrize(
    "config",
    [
        Config(fix="safe", patience=3),
        {"fix": "safe", "patience": 3},
        {"trainer": {"max_epochs": 9}, "memguard": {"fix": "safe", "patience": 3}},
    ],
)
def test_keywords_override_the_config(config):
    resolved = resolve_config(config, {"patience": 7, "log_dir": None})
    assert resolved == Config(fix="safe", patience=7, log_dir=None)


@pytest.mark.parametrize(
    ("config", "message"),
    [(3, "not int"), ({"memguard": "safe"}, "must be a mapping"), ({1: 2}, "unknown option '1'")],
)
def test_a_config_of_the_wrong_shape_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        resolve_config(config, {})
