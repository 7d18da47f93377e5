import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from memguard.records import Holder, Outcome
from memguard.records.units import MIB
from memguard.reporting.page.source import excerpt
from memguard.reporting.report import Report
from tests.reporting.made_up import FORECAST, HOSTILE, SPILL, finding, sample, summary

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.classes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.classes += (dict(attrs).get("class") or "").split()

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("script", "style", "title"):
            self.texts.append(data.strip())


def browse(report, folder):
    """The page once its scripts have run, with no network; a console message fails the test."""
    path = folder / "report.html"
    path.write_text(report.to_html(), encoding="utf-8")
    options = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"),
        *("--window-size=1200,900", "--enable-logging=stderr", "--dump-dom"),
    ]
    command = [CHROMIUM, *options, path.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True)
    assert not re.findall(r".*:CONSOLE.*", done.stderr)
    return Page(done.stdout)


@needs_chromium
def test_the_page_shows_verdict_timeline_finding_and_breakdown(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("def step(self):\n    self.val_outputs.append(out)\n")
    leak = finding(location=f"{script}:2", forecast=FORECAST, fixes=(SPILL,))
    page = browse(Report.merge([summary(leak)], map(sample, range(30))), tmp_path)
    assert page.texts[:2] == ["memguard report", "1 leak confirmed in 7 epochs"]
    marks = {"in use", "resident", "train", "validation", "checkpoint", "fix: spill"}
    assert marks | {"forecast", "limit (cgroup)", "planned end"} <= set(page.texts)
    assert {"self.val_outputs.append(out)", "parameters", "18.0 MiB"} <= set(page.texts)
    assert {"mg-curve", "mg-blamed"} <= set(page.classes)


@needs_chromium
def test_names_stay_text_in_the_page_and_in_the_charts(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("a <img> b\n")
    link = '<a href="x">spill</a></script><img src=x>'
    fix = replace(SPILL, name=link, note=HOSTILE)
    leak = finding(holder=HOSTILE, device=HOSTILE, location=f"{script}:1", fixes=(fix,))
    dead = summary(leak, remarks=(HOSTILE,), holders=(Holder(HOSTILE, 1),), outcome=Outcome.KILLED)
    samples = [sample(n, devices=(HOSTILE,)) for n in range(30)]
    page = browse(Report.merge([dead], samples), tmp_path)
    assert not {"img", "a"} & set(page.tags)
    assert f"fix: {link}" in page.texts
    assert any(r"<img src=x onerror=alert(1)>\x1b[31m\n\u202e" in text for text in page.texts)
    assert not {"\x1b", "\u202e"} & set("".join(page.texts))


@pytest.mark.slow
@needs_chromium
def test_a_long_run_on_many_ranks_is_thinned_and_drawn_as_it_is_scrolled_to(tmp_path):
    ranks = range(32)
    summaries = [summary(*[finding()] * (rank == 20), rank=rank) for rank in ranks]
    samples = [sample(n, rank=rank) for rank in ranks for n in range(2000)]
    page = browse(Report.merge(summaries, samples), tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 9 * MIB
    assert page.classes.count("mg-panel") == 32
    assert 2 <= page.classes.count("js-plotly-plot") <= 6
    assert next(text for text in page.texts if text.startswith("cpu, ")) == "cpu, rank 20"


def test_a_page_with_no_samples_leaves_plotly_out():
    html = Report.merge([]).to_html()
    assert "Nothing has been measured yet" in Page(html).texts
    assert len(html) < 20_000


def test_an_excerpt_marks_the_line(tmp_path):
    (tmp_path / "a.py").write_text("if x:\n    a\n    b\n    c\n    d\n")
    lines = excerpt(f"{tmp_path / 'a.py'}:4")
    assert lines == [(2, "a", False), (3, "b", False), (4, "c", True), (5, "d", False)]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('kept["loss"].append(é("é", "pw"))  # pw', ['kept["loss"].append(é("…", "…"))']),
        ('a = """\n\n\n\npw # x\n  pw""" + b"pw"', ['"…"', '"…"', '"…"', '  "…" + "…"']),
        ("log(f'{a[\"b\"]!r} pw'  # pw\n    'pw', 1)", ['log("…"', '    "…", 1)']),
        ('s["k9Xq2ZvB7w"].k9Xq2ZvB7w = 4817263541, "\\d#"', ['s["…"].<hidden> = <hidden>, "…"']),
        ("!login --token pw\nfit()", []),
    ],
)
def test_an_excerpt_has_no_strings_and_no_comments(tmp_path, source, shown):
    (tmp_path / "a.py").write_text(source + "\n", encoding="utf-8")
    lines = excerpt(f"{tmp_path / 'a.py'}:{min(5, len(source.splitlines()))}")
    assert [line.text for line in lines] == shown


@pytest.mark.parametrize("location", ["gone.py:1", "a.py:9", "a.py:0", "a.py", "notes.txt:1"])
def test_only_lines_of_existing_source_files_are_quoted(tmp_path, location):
    for name in ("a.py", "notes.txt"):
        (tmp_path / name).write_text("text\n")
    assert excerpt(str(tmp_path / location)) == []
