"""``memguard run`` outside any fit."""

import sys

import pytest

import memguard
from tests.cli.launch import memguard_run, run, write_script

GATHERING = """
    import sys, time

    def gather():
        rows = []
        for number in range(150):
            rows.append(bytes([number]) * 2**20)
            time.sleep(0.01)
        return rows
"""


def launched(folder, source):
    write_script(folder, source)
    done = memguard_run(folder, "train.py")
    assert done.returncode == 0, done.stderr
    return done, memguard.load_report(folder / "memguard_logs")


def test_growth_is_a_note_with_its_holder_line_and_rate(tmp_path):
    done, report = launched(tmp_path, GATHERING + "\n    gather()")
    (note,) = report.notes
    assert (note.holder, note.status, note.phase) == ("rows", "suspected", "outside_fit")
    assert (note.location[-2:], note.growth_per) == (":7", "second")
    assert 10 * 2**20 < note.growth_bytes <= 110 * 2**20
    assert done.stderr.startswith("memguard: memory grew ")


def test_a_holder_that_goes_between_the_counters_and_its_count_leaves_nothing_unexplained(tmp_path):
    program = """
    import threading, time
    from memguard.guard.history import History

    def count_too_late(*arguments, count=History.count_at):
        if len(rows) >= 120:
            rows.clear()
            is_over.set()
        return count(*arguments)

    rows, is_over, History.count_at = [], threading.Event(), count_too_late
    while not is_over.wait(0.01):
        rows.append(bytes([1]) * 2**20)
        assert len(rows) < 999
    """
    assert " in rows (suspected)" in launched(tmp_path, program)[0].stderr


def test_a_list_that_is_returned_goes_by_its_new_name_and_was_never_emptied(tmp_path):
    _, report = launched(tmp_path, GATHERING + "\n    kept = gather()\n    time.sleep(1.5)")
    (note,) = report.notes
    assert (note.holder, note.location[-2:], note.bound) == ("kept", ":7", "")


@pytest.mark.slow
def test_the_fullest_moment_is_walked_although_its_holder_is_followed(tmp_path):
    _, report = launched(tmp_path, GATHERING + "\n    gather()\n    time.sleep(0.5)")
    assert report.holders[0].bytes > 90 * 2**20


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs malloc's counters")
def test_a_teardown_does_not_clear_a_native_climb_that_lasted_until_then(tmp_path):
    program = """
    import sqlite3, time
    database = sqlite3.connect(":memory:")
    database.execute("create table rows (data)")
    for _ in range(200):
        database.execute("insert into rows values (randomblob(1000000))")
        time.sleep(0.015)
    database.close()
    time.sleep(0.4)
    """
    assert " unexplained (suspected)" in launched(tmp_path, program)[0].stderr


def test_it_becomes_a_finding_when_the_limit_comes_within_reach(tmp_path):
    write_script(tmp_path, GATHERING + "\n    kept = gather()")
    done = memguard_run(tmp_path, "--set", "memory_limit=190 MiB", "train.py")
    assert "LeakWarning" in done.stderr


@pytest.mark.slow
def test_a_script_that_the_program_starts_is_watched_too(tmp_path):
    (tmp_path / "child.py").write_text(GATHERING.replace("\n    ", "\n") + "gather()")
    done, _ = launched(
        tmp_path, "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    )
    assert " in rows (suspected)" in done.stderr


def test_a_program_that_skips_its_exit_handlers_has_finished_all_the_same(tmp_path):
    assert launched(tmp_path, "import os; os._exit(0)")[1].outcome == "finished"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and alarms")
def test_the_program_meets_nothing_of_the_watcher(tmp_path):
    write_script(
        tmp_path,
        GATHERING
        + """
    import gc, os, signal, threading
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    kept = gather()
    os.kill(os.getpid(), signal.SIGUSR1)
    print(signal.sigwait([signal.SIGUSR1]), signal.getitimer(signal.ITIMER_REAL), sys.gettrace())
    print(len(threading.enumerate()), gc.isenabled(), "numpy" in sys.modules, flush=True)
    if not (child := os.fork()):
        sys.exit(5)
    print(os.waitpid(child, 0)[1], sys.excepthook is sys.__excepthook__)
    sys.exit(3)
    """,
    )
    bare, guarded = run(tmp_path, sys.executable, "train.py"), memguard_run(tmp_path, "train.py")
    assert (guarded.returncode, guarded.stdout) == (3, bare.stdout)


@pytest.mark.slow
def test_data_is_loaded_quietly_and_growth_after_the_fit_is_seen(tmp_path):
    pytest.importorskip("torch")
    done, report = launched(
        tmp_path,
        GATHERING
        + """
    import torch
    data, net = gather(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for epoch in range(8):
        for x in torch.utils.data.DataLoader(torch.ones(20, 1)):
            net(x).sum().backward(), optimizer.step()
    time.sleep(1.5)
    results = []
    for number in range(200):
        results.append(bytes([number]) * 2**20), time.sleep(0.01)
    """,
    )
    assert "LeakWarning" not in done.stderr
    assert {note.holder: note.status for note in report.notes}["results"] == "suspected"
    assert "no leak found" not in done.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="earlier ones never warn of a fork")
@pytest.mark.parametrize("has_a_thread", [False, True])
def test_a_fork_is_warned_of_only_for_the_programs_own_threads(tmp_path, has_a_thread):
    program = f"""
    import os, threading, time
    for is_second in (False, True):
        if is_second and {has_a_thread}:
            threading.Thread(target=time.sleep, args=(1,)).start()
        os.fork() or os._exit(0)
        time.sleep(0.6)
    """
    write_script(tmp_path, program)
    assert ("multi-threaded" in memguard_run(tmp_path, "train.py").stderr) == has_a_thread


def test_sys_exit_still_pickles_and_binds_to_no_class(tmp_path):
    program = """
    import pickle, sys
    class Job:
        end = pickle.loads(pickle.dumps(sys.exit))
    Job().end(3)
    """
    write_script(tmp_path, program)
    assert memguard_run(tmp_path, "train.py").returncode == 3


@pytest.mark.slow
def test_a_finished_program_lists_what_it_held_at_its_fullest(tmp_path):
    program = """
    import time
    def load():
        rows = b"x" * 150 * 2**20
        time.sleep(1.5)
    load()
    time.sleep(1.5)
    rest = b"x" * 40 * 2**20
    time.sleep(1.5)
    """
    _, report = launched(tmp_path, program)
    assert report.holders[0].path == "rows"
    assert report.holders[0].bytes <= report.breakdown["cpu"].other_objects


@pytest.mark.slow
def test_a_loop_in_a_function_lists_what_it_held_before_that_returned(tmp_path):
    pytest.importorskip("torch")
    program = """
    import torch
    def main():
        net, table = torch.nn.Linear(8, 1), torch.ones(2**23)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            for batch in torch.utils.data.DataLoader(torch.ones(4, 8)):
                net(batch).sum().backward()
                optimizer.step()
    main()
    """
    _, report = launched(tmp_path, program)
    assert (report.holders[0].path, report.breakdown["cpu"].parameters) == ("table", 36)


@pytest.mark.slow
def test_the_programs_mocks_are_called_by_nobody_else(tmp_path):
    program = """
    import time
    from unittest import mock
    clocks = {name: mock.Mock(return_value=0) for name in ("time", "monotonic", "thread_time")}
    with mock.patch.multiple(time, **clocks):
        rows = b"x" * 2**26
        time.sleep(1.5)
    with mock.patch("builtins.open", mock.mock_open()) as opening:
        time.sleep(0.5)  # a look may have been under way
        opening.reset_mock()
        time.sleep(0.5)
    print(*(each.call_count for each in (*clocks.values(), opening)))
    """
    done, _ = launched(tmp_path, program)
    assert done.stdout == "0 0 0 0\n"
