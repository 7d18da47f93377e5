"""Runs ``memguard doctor`` with code of the test's in each process that it starts."""

import os
import textwrap
from pathlib import Path

from memguard.cli.main import main
from tests.programs import ROOT


def doctor(monkeypatch, capsys, framework, start_up=""):
    """Its exit status, and what it printed."""
    Path("start_up").mkdir()
    Path("start_up/sitecustomize.py").write_text(textwrap.dedent(start_up))
    folders = "start_up", str(ROOT), os.environ.get("PYTHONPATH", "")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    return main(["doctor", framework]), capsys.readouterr().out
