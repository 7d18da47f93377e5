import json
import os
import re
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

import memguard
from memguard.errors import LogError
from memguard.records import Holder, Outcome, Status
from memguard.records.units import GIB, MIB
from memguard.reporting.log.codec import encode
from memguard.reporting.log.format import apply_changes
from memguard.reporting.log.reader import load_report, read_run
from memguard.reporting.log.writer import LogWriter
from memguard.reporting.series import SampleSeries
from tests.reporting.made_up import FORECAST, HOSTILE, SPILL, START, finding, sample, summary

FIRST = sample(0)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and rlimits")

PRELUDE = """
import os, sys
from pathlib import Path
from memguard.reporting.log.writer import LogWriter
from memguard.reporting.log.reader import read_run
from tests.reporting.made_up import *
writer = LogWriter(Path(sys.argv[1]), "run", 0)
samples = [sample(n) for n in range(4)]
writer.write(samples[:1], summary(finding(), outcome=Outcome.RUNNING))
"""


def in_child(code, folder):
    command = [sys.executable, "-c", PRELUDE + code, str(folder)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)


@pytest.fixture
def writer(tmp_path):
    return LogWriter(tmp_path, "run", 0)


@pytest.fixture
def file(writer):
    writer.write([FIRST], summary(finding(), outcome=Outcome.RUNNING))
    (path,) = writer.folder.iterdir()
    return path


def edit_header(file, **changes):
    header, rest = file.read_text().split("\n", 1)
    file.write_text(json.dumps({**json.loads(header), **changes}) + "\n" + rest)


def test_every_write_can_be_read_back_at_once(writer):
    other = finding(holder=HOSTILE + "\ud800", forecast=FORECAST, fixes=(SPILL,))
    history = [
        summary(),
        summary(finding(status=Status.SUSPECTED)),
        summary(finding(), other, holders=(Holder("a", 1),)),
        summary(other, remarks=("no NVML",)),
        summary(),
        summary(finding(location=None)),
    ]
    samples = []
    for n, latest in enumerate(history):
        samples.append(sample(n))
        writer.write(samples, latest)
        assert read_run(writer.folder) == ([latest], samples)


def test_samples_that_were_thinned_since_the_last_write_are_not_written_twice(writer):
    first, thinned, new = map(sample, range(3))
    writer.write([first, thinned], summary())
    writer.write([first, new], summary())
    assert read_run(writer.folder)[1] == [first, new]


def test_only_changes_are_appended(writer, file):
    writer.write([FIRST], summary(finding(retained_bytes=5), outcome=Outcome.RUNNING, epochs=8))
    last = json.loads(file.read_text().splitlines()[-1])
    assert last == {"summary": {"epochs": 8, "findings": [{"retained_bytes": 5}]}}


def test_ranks_and_call_sites_get_files_of_their_own(tmp_path):
    for rank in (1, 0, 0):
        LogWriter(tmp_path, "run", rank).write([], summary(finding(), rank=rank))
    assert [each.rank for each in read_run(tmp_path)[0]] == [0, 0, 1]
    assert load_report(tmp_path).findings[0].ranks == (0, 1)


def test_a_root_means_its_newest_run_and_a_file_means_itself(tmp_path, file):
    LogWriter(tmp_path, "another", 0).write([], summary())
    (tmp_path / "empty").mkdir()
    os.utime(file, (1, 1))
    assert load_report(tmp_path).log_dir == tmp_path / "another"
    assert load_report(str(file)).findings[0].holder == "model.val_outputs"


def test_changing_directory_does_not_move_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with memguard.watch({}, log_dir="logs") as guard:
        monkeypatch.chdir(tmp_path.parent)
        list(guard.epochs(range(2)))
    assert load_report(tmp_path / "logs").outcome == "finished"


@pytest.mark.slow
def test_the_file_stays_bounded_and_keeps_the_span_and_the_peak(writer, file):
    samples, latest, largest = SampleSeries([FIRST]), summary(finding()), 0
    for n in range(1, 100_000):
        samples.append(sample(n, 9 * GIB if n == 777 else None))
        writer.write(samples, latest)
        if n % 100 == 0:
            largest = max(largest, file.stat().st_size)
    summaries, samples = read_run(file)
    assert largest < 3 * MIB
    assert summaries == [latest]
    assert (samples[0], samples[-1]) == (sample(0), sample(99_999))
    assert sample(777, 9 * GIB) in samples
    assert list(writer.folder.iterdir()) == [file]


def test_a_torn_last_line_is_ignored(file):
    with file.open("a") as log:
        log.write('{"summary":{"findings":[')
    assert len(load_report(file).findings) == 1


def test_a_live_process_is_running(file):
    assert load_report(file).outcome == "running"


def test_a_reused_pid_is_not_taken_for_the_writer(file):
    edit_header(file, started=1.0)
    assert load_report(file).outcome == "killed"


def test_a_process_on_another_host_is_not_declared_dead(file):
    edit_header(file, started=1.0, host="elsewhere")
    assert load_report(file).outcome == "running"


@posix_only
def test_findings_survive_sigkill(tmp_path):
    code = "writer.write(samples[:2], summary(finding(), outcome=Outcome.RUNNING, epochs=9))\n"
    assert in_child(code + "os.kill(os.getpid(), 9)", tmp_path).returncode == -9
    report = load_report(tmp_path)
    assert (report.outcome, len(report.findings), len(report.samples)) == ("killed", 1, 2)


@posix_only
def test_a_forked_child_writes_nothing(tmp_path):
    code = """
if os.fork() == 0:
    writer.write(samples[:2], summary())
    os._exit(0)
os.wait()
writer.write(samples[::2], summary())
"""
    assert in_child(code, tmp_path).stderr == ""
    assert read_run(tmp_path)[1] == [sample(0), sample(2)]


@posix_only
def test_a_full_disk_leaves_the_log_readable_and_loses_nothing_once_there_is_room(tmp_path):
    code = """
import resource
soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
(file,) = writer.folder.iterdir()
resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 40, hard))
for n in (1, 2):
    try:
        writer.write(samples[: n + 1], summary(finding()))
    except OSError:
        print("refused", len(read_run(file)[1]), len(os.listdir(writer.folder)))
resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
writer.write(samples, summary())
"""
    assert in_child(code, tmp_path).stdout == "refused 1 1\nrefused 1 1\n"
    assert read_run(tmp_path) == ([summary()], [sample(n) for n in range(4)])


def test_removed_files_are_written_anew_and_each_keeps_its_name(tmp_path, writer, file):
    shutil.rmtree(writer.folder)
    later = LogWriter(tmp_path, "run", 0)
    assert not later.write([], summary(epochs=1))
    assert writer.write([FIRST, sample(1)], summary(epochs=2))
    assert read_run(file) == ([summary(epochs=2)], [sample(0), sample(1)])
    assert sorted(each.epochs for each in read_run(tmp_path)[0]) == [1, 2]


def test_an_unusable_folder_raises_oserror(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        LogWriter(tmp_path / "file", "run", 0).write([], summary())


def test_a_newer_format_is_refused(file):
    edit_header(file, memguard_log=4)
    with pytest.raises(LogError, match="log format 4, and this release reads up to 3"):
        load_report(file)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b'{"loss": 1}\n', b"[1]\n", b"[" * 9000, b'{"memguard_log": "1"}\n'],
    ids=lambda content: repr(content[:20]),
)
def test_a_foreign_file_is_refused(tmp_path, content):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(LogError, match="x is not a memguard log"):
        load_report(tmp_path / "x")


@pytest.mark.parametrize(
    "line",
    ["{", "3", '{"sample": {}}', '{"summary": {"findings": [3]}}', '{"summary": {"epochs": "x"}}'],
)
def test_damage_is_reported_with_its_line(file, line):
    with file.open("a") as log:
        log.write(line + "\n")
    with pytest.raises(LogError, match=r"damaged .* line 4"):
        load_report(file)


@pytest.mark.parametrize("number", ["9" * 400, "1e999", "NaN", "-1e29", "9" * 29, "0"])
def test_any_number_anywhere_gives_a_report_or_a_clear_error(number, tmp_path):
    stored = Path(__file__).with_name("format-1.jsonl").read_text()
    outcomes = set()
    for place in re.finditer(r"(?<=[:\[,])-?[\d.]+(?=[,\]}])", stored):
        (tmp_path / "log").write_text(stored[: place.start()] + number + stored[place.end() :])
        try:
            report = load_report(tmp_path / "log")
        except LogError:
            outcomes.add("refused")
        else:
            assert str(report).startswith("memguard: ")
            assert json.dumps(report.to_dict(), allow_nan=False)
            outcomes.add("read")
    assert ("read" in outcomes) == (len(number) < 99 and number not in ("1e999", "NaN"))


def test_unknown_entries_and_fields_are_skipped(file):
    with file.open("a") as log:
        log.write('{"novelty": 1}\n{"summary": {"novelty": 1, "fits": 4}}\n')
    assert read_run(file)[0][0].fits == 4


@pytest.mark.parametrize("name", ["", "missing"])
def test_no_log_is_an_error(tmp_path, name):
    with pytest.raises(LogError, match=r"no (memguard )?log"):
        load_report(tmp_path / name)


def test_format_1_opens_in_every_release(tmp_path):
    """Never regenerate this file: it stands for the logs that users already have."""
    shutil.copy(Path(__file__).with_name("format-1.jsonl"), tmp_path / "rank0-pid1.jsonl")
    report = load_report(tmp_path)
    (leak,) = report.findings
    assert (leak.kind, leak.status, leak.phase) == ("validation-leak", "fixed", "validation")
    assert (leak.holder, leak.growth_bytes) == ("model.val_outputs", 4 * MIB)
    assert (leak.forecast.limit.total, leak.fixes[0].freed_bytes) == (16 * GIB, 28 * MIB)
    assert [each.time - START for each in report.samples] == [0, 1, 2]
    assert (report.outcome, report.breakdown["cpu"].parameters) == ("finished", 18 * MIB)


@pytest.mark.parametrize(("other_device", "device"), [("", "cpu"), ('"cuda:0":{},', "")])
def test_the_largest_holders_of_format_1_become_holders(tmp_path, other_device, device):
    killed = Path(__file__).with_name("format-1.jsonl").read_text().splitlines(keepends=True)[:5]
    stored = "".join(killed).replace('"breakdown":{', '"breakdown":{' + other_device)
    (tmp_path / "log").write_text(stored)
    assert load_report(tmp_path / "log").holders == [Holder("model.val_outputs", 28 * MIB, device)]


def test_format_2_opens_whole_in_every_release():
    """As 0.2.0 wrote it. Never regenerate this file either."""
    path = Path(__file__).with_name("format-2.jsonl")
    _, *entries = map(json.loads, path.read_text().splitlines())
    stored = reduce(apply_changes, (each["summary"] for each in entries if "summary" in each), {})
    (read,), samples = json.loads(encode(read_run(path)))

    assert stored.pop("largest") == [[each["path"], each["bytes"]] for each in read["holders"]]
    assert has_all_of(read, stored)
    assert has_all_of(samples, [each["sample"] for each in entries if "sample" in each])
    assert "holder-growth: outputs grows 1.0 MiB per epoch" in str(load_report(path))


def has_all_of(read, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(name in read and has_all_of(read[name], stored[name]) for name in stored)
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(has_all_of, read, stored))
    return read == stored
