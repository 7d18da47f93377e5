"""``memguard run`` behaves as ``python`` does. No framework is imported here."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from memguard.cli import attach
from memguard.config import resolve_config
from tests.cli.launch import MEMGUARD, memguard_run, run, write_script

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

SHOW_ITSELF = """
import sys
loaded = sorted({"numpy", "torch", "keras", "tensorflow", "jax"} & set(sys.modules))
print(__name__, __file__, sys.argv, sys.path, loaded)
sys.exit(7)
"""

COUNT_SIGNALS = """
import faulthandler, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
faulthandler.dump_traceback_later(60, exit=True)  # a lost signal must not hang the tests
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGUSR2:
    print(int(number), flush=True)
sys.exit(5)
"""

SHOW_FLAGS = (
    "import sys; print(sys.flags, sys.warnoptions, sys._xoptions, sys.stdout.write_through)"
)


@contextmanager
def started(folder, source, **how):
    write_script(folder, source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, how = [*MEMGUARD, "run", "train.py"], how or {"start_new_session": True}
    with subprocess.Popen(command, cwd=folder, **pipes, **how) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("program", [("train.py",), ("-m", "train")])
def test_arguments_main_path_and_status_are_as_under_python(tmp_path, program):
    write_script(tmp_path, SHOW_ITSELF)
    arguments = (*program, "--fix", "x", "--", "-h", "a b", "")
    bare = run(tmp_path, sys.executable, *arguments)
    guarded = memguard_run(tmp_path, "--fix=safe", *arguments)
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (7, bare.stdout, "")
    assert bare.stdout.endswith(" []\n")


@pytest.mark.parametrize("is_before", [True, False])
def test_pythons_flags_reach_the_script(tmp_path, is_before):
    write_script(tmp_path, SHOW_FLAGS)
    flags = ["-uOO", "-W", "ignore::FutureWarning", "-Xutf8", "-X", "mine=1"]
    command = [*flags, "-Bm", "memguard", "run"]
    if not is_before:
        command = ["-mmemguard", "run", *flags, "--fix", "safe", "-B"]
    guarded = run(tmp_path, sys.executable, *command, "train.py")
    assert guarded.stdout == run(tmp_path, sys.executable, *flags, "-B", "train.py").stdout != ""


def test_a_script_that_ignores_the_environment_is_still_guarded(tmp_path):
    write_script(tmp_path, "import sys; print(sys.flags.optimize, type(sys.meta_path[0]).__name__)")
    done = memguard_run(tmp_path, "-E", "train.py", PYTHONOPTIMIZE="1")
    assert done.stdout == "0 _FrameworkFinder\n"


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
    assert done.stderr.startswith("memguard: too short to judge growth")


def test_set_gives_any_option(tmp_path):
    write_script(tmp_path, "import os; print(os.environ['MEMGUARD_CONFIG'])")
    settings = "patience='3'", "ignore=*.cache", "fix=[trim, collect]", "log_dir=null"
    settings += 'drop=["x"]', "drop=y['a']"
    done = memguard_run(tmp_path, *(w for each in settings for w in ("--set", each)), "train.py")
    wanted = {"patience": 3, "ignore": "*.cache", "fix": ["trim", "collect"], "log_dir": None}
    wanted["drop"] = ["x", "y['a']"]
    assert resolve_config(done.stdout.strip(), {}) == resolve_config(wanted, {})
    for bad, words in [("patience", "KEY=VALUE"), ("patients=3", "patience")]:
        done = memguard_run(tmp_path, "--set", bad, "train.py")
        assert (done.returncode, words in done.stderr) == (2, True)


def test_a_framework_that_cannot_be_guarded_still_imports(tmp_path):
    (tmp_path / "keras.py").write_text("VERSION = 99")
    write_script(tmp_path, "import keras; print(keras.VERSION, type(keras.__loader__).__name__)")
    done = memguard_run(tmp_path, "train.py")
    assert (done.returncode, done.stdout) == (0, "99 SourceFileLoader\n")
    assert "memguard: cannot guard keras" in done.stderr


@posix_only
def test_each_signal_arrives_once_whether_sent_to_the_command_or_to_its_group(tmp_path):
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    with started(tmp_path, COUNT_SIGNALS) as process:
        for send in (os.killpg, os.kill):
            for number in sorted(numbers - {signal.SIGUSR2})[:36]:
                send(process.pid, number)
                assert process.stdout.readline() == f"{int(number)}\n"
            process.send_signal(max(numbers))  # taken last, so the command has caught up
            assert process.stdout.readline() == f"{int(max(numbers))}\n"
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", 5)


@posix_only
def test_a_script_that_leaves_the_group_still_hears_its_signals(tmp_path):
    with started(tmp_path, "import os; os.setpgrp()" + COUNT_SIGNALS) as process:
        os.killpg(process.pid, signal.SIGUSR2)
        assert process.wait(30) == 5


@posix_only
def test_the_command_stops_and_goes_on_with_the_script(tmp_path):
    source = "print('ready', flush=True); print(input())"
    with started(tmp_path, source, preexec_fn=os.setpgrp) as process:
        os.killpg(process.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        process.send_signal(signal.SIGCONT)
        assert process.communicate("on\n", timeout=30)[0] == "on\n"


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


def test_why_a_fit_runs_unguarded_is_said_without_secrets(capsys):
    with attach._or_unguarded():
        raise KeyError("hf_x9Qz7KpLm3VbT1aWc8")
    assert "unguarded: KeyError(<hidden>)" in capsys.readouterr().err
