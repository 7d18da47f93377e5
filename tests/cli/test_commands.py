import json
import os
import sys
from pathlib import Path

import pytest

from memguard.cli.main import main
from memguard.config import Config, resolve_config
from memguard.records import Status
from memguard.reporting.log.writer import LogWriter
from tests.reporting.made_up import finding, sample, summary


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MEMGUARD_CONFIG", raising=False)


def log(*findings, root="memguard_logs"):
    LogWriter(Path(root), "run", 0).write([sample(0), sample(1)], summary(*findings))


def test_report_prints_the_run_in_the_default_folder(capsys):
    log(finding())
    assert main(["report"]) == 0
    assert "memguard: validation-leak: model.val_outputs grows" in capsys.readouterr().out


def test_report_looks_in_the_configured_folder(capsys, monkeypatch):
    log(root="elsewhere")
    Path("settings.yaml").write_text("log_dir: elsewhere")
    monkeypatch.setenv("MEMGUARD_CONFIG", "settings.yaml")
    assert main(["report"]) == 0
    assert capsys.readouterr().out.startswith("memguard: no leak found")


def test_json_and_html_go_together(capsys):
    log(finding())
    assert main(["report", "memguard_logs/run", "--json", "--html", "page.html"]) == 0
    assert json.loads(capsys.readouterr().out)["findings"][0]["kind"] == "validation-leak"
    assert "model.val_outputs" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("status", "on_leak", "on_suspect"),
    [
        (Status.CONFIRMED, 1, 1),
        (Status.FIXED, 1, 1),
        (Status.SUSPECTED, 0, 1),
        (Status.BOUNDED, 0, 0),
        (Status.SETTLED, 0, 0),
    ],
)
def test_which_findings_fail(status, on_leak, on_suspect):
    log(finding(status=status))
    assert main(["report", "--fail-on-leak"]) == on_leak
    assert main(["report", "--fail-on-suspect"]) == on_suspect


def test_a_run_that_logged_no_fit_does_not_pass_on_an_older_log(capsys):
    log()
    Path("memguard_logs/newer").mkdir()
    Path("memguard_logs/newer/settings.yaml").touch()
    os.utime("memguard_logs/newer/settings.yaml", (sample(2).time,) * 2)
    assert main(["report", "--fail-on-leak"]) == 2
    assert "has logged no fit" in capsys.readouterr().err
    assert main(["report", "memguard_logs/run", "--fail-on-leak"]) == 0


def test_html_without_its_libraries_names_them(capsys, monkeypatch):
    log()
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert main(["report", "--html", "page.html"]) == 2
    assert capsys.readouterr().err.endswith("pip install Jinja2 plotly\n")


def test_init_writes_the_defaults(capsys):
    assert main(["init"]) == 0
    assert resolve_config("memguard.yaml", {}) == Config()
    assert main(["init", "-"]) == 0
    assert capsys.readouterr().out == Path("memguard.yaml").read_text()


def test_init_replaces_a_file_only_when_forced():
    Path("memguard.yaml").write_text("fix: safe")
    assert main(["init"]) == 2
    assert Path("memguard.yaml").read_text() == "fix: safe"
    assert main(["init", "--force"]) == 0
    assert resolve_config("memguard.yaml", {}) == Config()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("repot", "invalid choice"),
        ("report --jsn", "unrecognized arguments: --jsn"),
        ("report nowhere", "no log at nowhere"),
        ("report train.py", "train.py is not a memguard log"),
        ("report --html nowhere/page.html", "cannot write nowhere"),
        ("init nowhere/memguard.yaml", "cannot write nowhere"),
        ("run", "name a script"),
        ("run -m", "name a script"),
        ("run --fix", "expected one argument"),
        ("run tran.py", "no such script: tran.py"),
        ("run --fix saef train.py", "safe"),
        ("run --config nowhere.yaml train.py", "nowhere.yaml"),
        ("run -O", "name a script"),
        ("run -Z train.py", "unrecognized arguments: -Z"),
        ("run --set drop=[a, b] train.py", "no such script: b]"),
        ("run --set drop=[a train.py", "brackets do not match"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, cause):
    log()
    Path("train.py").write_text("print()\n")
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("memguard: error: ")
    assert cause in line
