from pathlib import Path

import pytest

from memguard.config import Config, default_yaml, resolve_config
from memguard.errors import ConfigError

TEXT = "fix: safe\nlog_dir: café\n"
MEANING = Config(fix="safe", log_dir="café")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, **overrides):
        data = content.encode() if isinstance(content, str) else content
        Path("memguard.yaml").write_bytes(data)
        return resolve_config("memguard.yaml", overrides)

    return load


def test_values_are_read_as_typed(load):
    config = load(
        "fix: off\nmin_growth: 1e6\nmemory_limit: 1.5 GiB\noverhead: 2%\non_leak: STOP\n"
        "patience: 010\nlog_dir: 2025-01-31\nignore: dataset.cache\ndrop:\nmetrics: on\n"
    )
    assert config == Config(
        min_growth=1_000_000,
        memory_limit=3 << 29,
        overhead=0.02,
        on_leak="stop",
        patience=10,
        log_dir=Path("2025-01-31"),
        ignore=["dataset.cache"],
        metrics=True,
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_ending_works(load, encoding, newline):
    assert load(TEXT.replace("\n", newline).encode(encoding)) == MEANING


@pytest.mark.parametrize(
    "content",
    [
        "---\nfix: safe\nlog_dir: café\n---\n",
        '{"fix": "safe", "log_dir": "café"}',
        "memguard:\n\tfix:\tsafe\t# tabs\n\tlog_dir: café\n",
        "patience: many\nmodel: !include net.yaml\nmemguard:\n  fix: safe\n  log_dir: café\n",
        "base: &base {fix: off, log_dir: café}\nmemguard:\n  <<: *base\n  fix: safe\n",
        "# größe\n".encode("cp1252") + TEXT.encode(),
    ],
)
def test_layouts_mean_the_same(load, content):
    assert load(content) == MEANING


@pytest.mark.parametrize("content", ["", "\ufeff", "# nothing\n", "---\n", "a: 1\nmemguard:\n"])
def test_a_file_with_no_options_gives_the_defaults(load, content):
    assert load(content) == Config()


def test_the_file_of_defaults_explains_every_option_and_changes_none(load):
    assert load(default_yaml()) == Config()
    for name, field in Config.model_fields.items():
        assert f"# {field.description}\n{name}: " in default_yaml()


@pytest.mark.parametrize(
    ("content", "start", "advice"),
    [
        ("fix: safe\non-leak: stop", ":2: unknown option 'on-leak'", "Did you mean 'on_leak'?"),
        ("memguard:\n  fix: saef", ":2: fix cannot be 'saef'", "Did you mean 'safe'?"),
        ("fix: safe\nfix: off", ":2: 'fix' is repeated", "first set on line 1"),
        ("seed: 1\nmemgaurd:\n  fix: safe", ":2: unknown key", "Did you mean 'memguard'?"),
        ("memguard:\nfix: safe", ":1: nothing is under 'memguard'", "indent"),
        ("fix: safe\n---\nfix: off", ":3: a second YAML document", "in one"),
        ("fix=safe", ":1: expected lines such as 'fix: safe'", "'fix=safe'"),
        ("KEY=hunter2", ":1: expected lines such as 'fix: safe'", "found '<hidden>'"),
        ("key: a: Zq8xK2vB7w", ":1: not valid YAML", "'key: <hidden>'"),
        ("password: correct horse: battery", ":1: not valid YAML", "'password: <hidden>'"),
        ("password: *Zq8xK2vB7w", ":1: not valid YAML", "undefined alias <hidden>"),
        ("ghp_x7Kq9ZmW2vRt4LpB8nYc3J: a", ":1: unknown option '<hidden>'", "expected"),
        ("metrics_key: a: Zq8xK2vB7w", ":1: not valid YAML", "'metrics_key: <hidden>'"),
        ("- fix: safe", ":1: expected lines such as 'fix: safe'", "a list"),
        ("[a]: b", ":1: expected the name of an option", "before ':'"),
        ("ignore: *.cache", ":1: not valid YAML at 'ignore: *.cache'", "Quote a pattern"),
        ("log_dir: café".encode("cp1252"), ":1: log_dir is not valid UTF-8", "save the file"),
        (r'log_dir: "C:\temp"', ":1: log_dir cannot be", "single quotes"),
        (r'log_dir: "\UFFFFFFFF"', ": not valid YAML", ""),
        (b"PK\x03\x04\x00\x01", ": not a text file", ""),
        ("drop: &self [*self]", ": nested too deeply", "contains itself"),
        pytest.param("- " * 5000, ": nested too deeply", "", id="deep"),
        pytest.param("#" * (2**20 + 1), ": over 1 MiB", "too large", id="large"),
    ],
)
def test_a_bad_file_is_refused_in_one_line_that_says_where(load, content, start, advice):
    with pytest.raises(ConfigError) as refusal:
        load(content)
    (message,) = str(refusal.value).splitlines()
    assert message.startswith("memguard.yaml" + start)
    assert advice in message


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_bomb_is_refused(load, form):
    lines = ["a0: &a0 {x: y}"]
    lines += [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30)]
    with pytest.raises(ConfigError, match="aliases expand to over a million values"):
        load("\n".join([*lines, "memguard: {drop: *a29}"]))


def test_a_python_tag_runs_nothing(load):
    with pytest.raises(ConfigError, match="log_dir cannot have the tag '!!python/object/apply"):
        load("log_dir: !!python/object/apply:os.mkdir [made]")
    assert not Path("made").exists()


def test_a_missing_file_is_refused_with_its_nearest_neighbour(load):
    load(TEXT)
    with pytest.raises(ConfigError, match=r"memguard\.yml: no such .* mean 'memguard\.yaml'\?"):
        resolve_config("memguard.yml", {})


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="cannot read the settings file"):
        resolve_config(tmp_path, {})


def test_keywords_override_the_file_and_are_not_blamed_on_it(load):
    assert load(TEXT, fix="off") == Config(log_dir="café")
    with pytest.raises(ConfigError, match=r"^fix cannot be 'saef'"):
        load(TEXT, fix="saef")


def test_the_environment_names_the_file_only_when_there_is_no_config(load, monkeypatch):
    load(TEXT)
    monkeypatch.setenv("MEMGUARD_CONFIG", "memguard.yaml")
    assert resolve_config(None, {"patience": 3}) == Config(fix="safe", log_dir="café", patience=3)
    assert resolve_config({}, {}) == Config()


def test_a_bad_file_from_the_environment_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMGUARD_CONFIG", str(tmp_path / "gone.yaml"))
    with pytest.raises(ConfigError, match=r"^\$MEMGUARD_CONFIG: .*gone\.yaml: no such"):
        resolve_config(None, {})
