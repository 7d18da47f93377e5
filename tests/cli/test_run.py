"""``memguard run`` behaves as ``python`` does. No framework is imported here."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from memguard.config import resolve_config
from tests.cli.launch import MEMGUARD, memguard_run, run, write_script

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

SHOW_ITSELF = """
import sys
loaded = sorted({"memguard", "torch", "keras", "tensorflow", "yaml"} & set(sys.modules))
print(__name__, __file__, sys.argv, sys.path, loaded)
sys.exit(7)
"""

COUNT_SIGNALS = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print(signal.Signals(number).name, flush=True))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(5))
print("ready", flush=True)
sys.stdin.read()
"""


@contextmanager
def started(folder, source):
    write_script(folder, source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*MEMGUARD, "run", "train.py"]
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


@pytest.mark.parametrize("program", [("train.py",), ("-m", "train")])
def test_arguments_main_path_and_status_are_as_under_python(tmp_path, program):
    write_script(tmp_path, SHOW_ITSELF)
    arguments = (*program, "--fix", "x", "--", "-h", "a b", "")
    bare = run(tmp_path, sys.executable, *arguments)
    guarded = memguard_run(tmp_path, "--fix=safe", *arguments)
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (7, bare.stdout, "")
    assert bare.stdout.endswith(" []\n")


def test_a_traceback_is_as_under_python(tmp_path):
    write_script(tmp_path, "raise KeyError(1)")
    bare, guarded = run(tmp_path, sys.executable, "train.py"), memguard_run(tmp_path, "train.py")
    assert (guarded.returncode, guarded.stderr) == (1, bare.stderr)


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWNER = 'user'; print('customised')")
    write_script(tmp_path, "import sitecustomize; print(sitecustomize.OWNER)")
    done = memguard_run(tmp_path, "train.py", PYTHONPATH=str(tmp_path / "site"))
    assert done.stdout.endswith("customised\nuser\n")


def test_settings_reach_the_script_through_the_run_folder(tmp_path):
    (tmp_path / "in.yaml").write_text("log_dir: out\noverhead: 2%\nignore: a.*\nfix: safe")
    write_script(tmp_path, "import os; print(os.environ['MEMGUARD_CONFIG'])")
    done = memguard_run(tmp_path, "--config", "in.yaml", "--fix", "trim,collect", "train.py")
    saved = Path(done.stdout.strip())
    overrides = {"fix": ["trim", "collect"], "log_dir": tmp_path / "out"}
    assert resolve_config(saved, {}) == resolve_config(tmp_path / "in.yaml", overrides)
    assert saved.parents[1] == tmp_path / "out"
    assert done.stderr.startswith("memguard: nothing was guarded: no Lightning, Keras")


def test_set_gives_any_option(tmp_path):
    write_script(tmp_path, "import os; print(os.environ['MEMGUARD_CONFIG'])")
    settings = "patience=3", "ignore=*.cache", "fix=[trim, collect]", "log_dir=null"
    done = memguard_run(tmp_path, *(w for each in settings for w in ("--set", each)), "train.py")
    wanted = {"patience": 3, "ignore": "*.cache", "fix": ["trim", "collect"], "log_dir": None}
    assert resolve_config(done.stdout.strip(), {}) == resolve_config(wanted, {})
    for bad, words in [("patience", "KEY=VALUE"), ("patients=3", "patience")]:
        done = memguard_run(tmp_path, "--set", bad, "train.py")
        assert (done.returncode, words in done.stderr) == (2, True)


def test_having_nothing_to_guard_is_said_while_the_script_runs(tmp_path):
    write_script(tmp_path, "import sys, time; time.sleep(1); print('over', file=sys.stderr)")
    impatient = "from memguard.cli import launcher, main; launcher._WAIT_FOR_A_FIT = 0; main.main()"
    done = run(tmp_path, sys.executable, "-c", impatient, "run", "train.py")
    assert "nothing is guarded yet" in done.stderr.partition("over\n")[0]


def test_a_framework_that_cannot_be_guarded_still_imports(tmp_path):
    (tmp_path / "keras.py").write_text("VERSION = 99")
    write_script(tmp_path, "import keras; print(keras.VERSION, type(keras.__loader__).__name__)")
    done = memguard_run(tmp_path, "train.py")
    assert (done.returncode, done.stdout) == (0, "99 SourceFileLoader\n")
    assert "memguard: cannot guard keras" in done.stderr


@posix_only
def test_each_signal_arrives_once_whether_sent_to_the_command_or_to_its_group(tmp_path):
    with started(tmp_path, COUNT_SIGNALS) as process:
        for send, name in [(os.killpg, "SIGINT"), (os.kill, "SIGTERM"), (os.kill, "SIGUSR1")]:
            send(process.pid, signal.Signals[name])
            assert process.stdout.readline() == f"{name}\n"
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", 5)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_command_dies_of_the_signal_that_ended_the_script(tmp_path, name):
    source = """
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ready", flush=True)
        sys.stdin.read()
    """
    with started(tmp_path, source) as process:
        process.send_signal(signal.Signals[name])
        assert process.wait() == -signal.Signals[name]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_killing_the_command_leaves_no_orphan(tmp_path):
    source = "import time; print('ready', flush=True); time.sleep(60); print('orphaned')"
    with started(tmp_path, source) as process:
        process.kill()
        assert process.stdout.read() == ""
