"""The README's snippets run as written, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import memguard
from tests.programs import ROOT, run_python

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippet(language, word):
    blocks = re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)
    (block,) = [block for block in blocks if word in block]
    return block


def lightning_names():
    from tests.lightning import tiny

    return {
        "Trainer": lambda **options: tiny.L.Trainer(**tiny.QUIET, **options),
        "module": tiny.KeepsValidationOutputs(),
        "train_loader": tiny.loader(),
        "val_loader": tiny.loader(1),
    }


def test_the_lightning_snippet():
    names = lightning_names()
    with pytest.warns(memguard.LeakWarning, match=r"model\.kept"):
        exec(snippet("python", "memguard.lightning"), names)


@pytest.mark.recent_torch
def test_the_yaml_snippet(monkeypatch, capsys):
    Path("memguard.yaml").write_text(snippet("yaml", "fix"))
    monkeypatch.setenv("MEMGUARD_CONFIG", "memguard.yaml")
    exec(snippet("python", "memguard.lightning"), lightning_names())
    assert "1 leak fixed in 10 epochs" in capsys.readouterr().err


def test_the_keras_snippet(capsys):
    keras, np = pytest.importorskip("keras"), pytest.importorskip("numpy")
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    exec(snippet("python", "memguard.keras"), {"model": model, "x": np.eye(4), "y": np.ones(4)})
    assert "memguard: no leak found in 10 epochs" in capsys.readouterr().err


def test_the_loop_snippet(capsys):
    torch = pytest.importorskip("torch")
    net, kept = torch.nn.Linear(2, 2), []
    names = {"net": net, "optimizer": torch.optim.SGD(net.parameters(), lr=0.1)}
    names["train_one_epoch"] = lambda: kept.append(torch.ones(2**18))
    exec(snippet("python", "memguard.watch"), names)
    assert "kept grows 1.0 MiB per epoch" in capsys.readouterr().out


@pytest.mark.recent_torch
def test_the_commands():
    pytest.importorskip("plotly")
    lightning_names()  # skips without Lightning
    Path("train.py").write_text(
        "from tests.lightning.tiny import *\nfit(KeepsValidationOutputs(), max_epochs=10)\n"
    )
    for line in snippet("console", "memguard run").splitlines():
        done = run_python("-m", *shlex.split(line.removeprefix("$ ")))
        assert done.returncode == 0, done.stderr
    assert "1 leak fixed" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("`", "") for heading in headings
            ]
