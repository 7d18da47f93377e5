"""A log that is removed or refused is mentioned once, and ends no run."""

import errno
import os
import shutil
import warnings
from pathlib import Path

import pytest

import memguard
from memguard.reporting.log.writer import LogWriter
from tests.cli.launch import memguard_run, write_script


def train(each_epoch):
    with memguard.watch({}, log_dir="logs") as guard:
        for epoch in guard.epochs(range(4)):
            each_epoch(epoch)
    return guard.report


def words_of(*fits):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("error")
        reports = [train(each_epoch) for each_epoch in fits]
    assert {report.outcome for report in reports} == {"finished"}
    return [str(warning.message) for warning in heard]


def test_a_removed_log_is_written_anew():
    (words,) = words_of(lambda _: shutil.rmtree("logs", ignore_errors=True))
    assert "was removed" in words
    report = memguard.load_report("logs")
    assert (report.outcome, report.samples[0].epoch) == ("finished", 0)


def test_a_file_in_the_folders_place_is_mentioned_once_for_all_fits():
    Path("logs").touch()
    (words,) = words_of(lambda _: None, lambda _: None)
    assert "writing the log failed in logs" in words


def test_a_disk_that_was_full_for_a_while_gets_the_whole_log(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_and_free(epoch):
        monkeypatch.setattr(LogWriter, "_append", full)
        monkeypatch.setattr(LogWriter, "_rewrite", full if epoch < 3 else rewrite)

    rewrite = LogWriter._rewrite
    (words,) = words_of(fill_and_free)
    assert "No space left" in words
    assert {sample.epoch for sample in memguard.load_report("logs").samples} >= {0, 1, 2, 3}


@pytest.mark.skipif(os.name != "posix", reason="a working directory cannot be removed")
def test_a_run_with_no_working_directory_is_still_watched():
    os.rmdir(os.getcwd())
    (words,) = words_of(lambda _: None)
    assert "writing the log failed" in words


@pytest.mark.parametrize("is_blocked", [True, False])
def test_the_command_and_its_settings_outlast_the_folder(tmp_path, is_blocked):
    if is_blocked:
        (tmp_path / "memguard_logs").touch()
    write_script(
        tmp_path,
        """
        import memguard, shutil
        shutil.rmtree("memguard_logs", ignore_errors=True)
        kept = []
        with memguard.watch({}) as guard:
            for _ in guard.epochs(range(4)):
                kept.append(bytearray(2**20))
        print(len(guard.report.findings))
        """,
    )
    done = memguard_run(tmp_path, "--set", "patience=2", "-W", "error", "train.py")
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    assert done.stderr.count("the log ") == 1
    assert "LeakWarning: memguard: holder-growth: kept" in done.stderr
