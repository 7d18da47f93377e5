import os
import socket
import sys
from pathlib import Path

import pytest

from memguard.cli import doctor as command
from tests.doctored import doctor


def test_the_host_passes_whatever_the_settings_and_the_text_is_safe_to_pass_on(monkeypatch, capsys):
    Path("settings.yaml").write_text("ignore: [kept]")
    monkeypatch.setenv("MEMGUARD_CONFIG", os.path.abspath("settings.yaml"))
    status, printed = doctor(monkeypatch, capsys, "python")
    assert status == 0, printed
    assert "ok      python on cpu: holder, rate and totals" in printed
    assert "limit   machine" in printed
    assert socket.gethostname() not in printed.split()
    assert "/" not in printed.replace("/dev/shm", "")
    assert sorted(os.listdir()) == ["settings.yaml", "start_up"]


@pytest.mark.skipif(sys.platform != "linux", reason="the lie is in glibc's counter")
def test_a_counter_that_lies_is_a_failure(monkeypatch, capsys):
    lie = """
        from memguard.measure.counters.heap import Heap
        Heap.in_use = lambda self, truth=Heap.in_use: truth(self) // 2
    """
    status, printed = doctor(monkeypatch, capsys, "python", lie)
    assert status == 1
    assert "FAILED  python on cpu: 128.0 MiB was planted, and bytes in use rose by 64." in printed


def test_a_framework_that_cannot_start_is_a_failure_with_no_path_in_it(monkeypatch, capsys):
    broken = """
        import sys
        class Broken:
            def find_spec(self, name, *_):
                if name == "jax":
                    raise ImportError("cannot open /home/name/libcuda.so here")
        sys.meta_path.insert(0, Broken())
    """
    status, printed = doctor(monkeypatch, capsys, "jax", broken)
    assert status == 1
    assert "FAILED  jax: ImportError: cannot open <hidden> here" in printed


@pytest.mark.parametrize(
    ("start_up", "words"),
    [
        ("import os; os._exit(3)", "python: the check ended with status 3"),
        ("import time; time.sleep(60)", "python: not done after"),
    ],
)
def test_a_check_that_does_not_end_is_a_failure(monkeypatch, capsys, start_up, words):
    monkeypatch.setattr(command, "_SECONDS", 0.2 if "sleep" in start_up else 55)
    status, printed = doctor(monkeypatch, capsys, "python", start_up)
    assert (status, words in printed) == (1, True)
