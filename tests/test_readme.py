"""The manual's snippets run as written, its outputs are real, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import memguard
from tests.programs import ROOT, run_python, write_program

README = (ROOT / "README.md").read_text()
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]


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


@pytest.mark.slow
@pytest.mark.recent_torch
def test_the_commands():
    pytest.importorskip("plotly")
    lightning_names()  # skips without Lightning
    Path("train.py").write_text(
        "from tests.lightning.tiny import *\nfit(KeepsValidationOutputs(), max_epochs=10)\n"
    )
    for line in snippet("console", "--html").splitlines():
        done = run_python("-m", *shlex.split(line.removeprefix("$ ")))
        assert done.returncode == 0, done.stderr
    assert "1 leak fixed" in Path("report.html").read_text(encoding="utf-8")


LOOP = """
import os, signal, torch

def main():
    for epoch in range(8):
        for x in torch.utils.data.DataLoader(data):
            net(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            {step}

net, data = torch.nn.Linear(256, 256), torch.ones(50, 256)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
outputs, unused_copy = [], torch.ones(2**20)
main()
"""
SYMPTOMS = {
    "Killed with no traceback": (
        "outputs.append(torch.ones(2**16)); epoch < 6 or os.kill(os.getpid(), signal.SIGKILL)"
    ),
    "Memory is high but steady": "pass",
}


def wording_of(line):
    """Without its figures."""
    return re.sub(r"\d[\d.,]*( [KMG]?i?B)?", "N", " ".join(line.split()))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("symptom", SYMPTOMS)
def test_a_symptoms_commands_print_what_the_page_shows(symptom, monkeypatch):
    pytest.importorskip("torch")
    page = (ROOT / "docs" / "symptoms.md").read_text(encoding="utf-8")
    section = page.partition(f"## {symptom}\n")[2]
    commands, shown = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:2]
    write_program(LOOP.format(step=SYMPTOMS[symptom]), "train.py")
    Path("memguard.yaml").write_text("memory_limit: 1 GiB")
    monkeypatch.setenv("MEMGUARD_CONFIG", "memguard.yaml")

    for line in commands.splitlines():
        done = run_python("-m", *shlex.split(line.removeprefix("$ "), comments=True))

    assert set(map(wording_of, shown.splitlines())) <= set(map(wording_of, done.stdout.split("\n")))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    manual = README.partition("## Manual")[2]
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in manual] == []


def test_the_files_that_use_private_interfaces_exist():
    section = prose_of(ROOT / "docs" / "architecture.md").partition("## Private interfaces")[2]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", "\n".join(rows))
    assert paths
    assert [path for path in paths if not (ROOT / "src" / "memguard" / path).exists()] == []
