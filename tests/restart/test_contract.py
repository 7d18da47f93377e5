"""A restart is the same run, or does not happen: replayed, restored, verified, and no file lost."""

import json
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import memguard
from tests.programs import ROOT, environment, first_only, run_python, write_program
from tests.restart import plain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")


@pytest.mark.slow
def test_the_set_up_is_replayed_within_a_launch_and_not_across_two(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    plain.write(
        """
        classes, split = list({f"class{n}" for n in range(20)}), random.sample(range(999), 9)
        rows = sys.stdin.read().split()
        print(classes, split, random.Random().random(), sep="|")
        """,
        after="print(rows, file=sys.stderr)",
    )
    first, second = (plain.resumed(plain.launch(given="a b\n")) for _ in range(2))
    (drawn,), (anew,) = (set(each.stdout.splitlines()) for each in (first, second))
    assert all(map(str.__ne__, drawn.split("|"), anew.split("|")))
    assert "['a', 'b']" in first.stderr


def test_what_the_loop_changed_is_put_back_and_no_secret_is_stored():
    plain.write(
        """
        import collections
        class Stopper:
            waited = 0
        random.seed(0)
        best, history = None, collections.defaultdict(list)
        stopper, own = Stopper(), random.Random(1)
        settings = {"token": sys.argv[-1], "rate": 1.0}
        """,
        """
        score = abs(epoch - 2) + own.random() / 2
        history["score"].append(score)
        settings["rate"] /= 2
        stopper.waited += 1
        if best is None or score < best:
            best, first_best = score, {"epoch": epoch}
        stored = (path.read_bytes() for path in Path().rglob("*") if path.is_file())
        assert not any(b"hf_" + b"s3cr3t" in each for each in stored)
        """,
        'print(model, best, first_best, history, stopper.waited, settings["rate"])',
    )
    done = plain.resumed(plain.launch("hf_s3cr3t"))
    assert done.stdout == plain.unbroken()
    assert "it ends with the same weights" in done.stderr


@pytest.mark.parametrize("folder", first_only('f"out-{time.time_ns()}"', '"out"'))
def test_a_set_up_that_clears_its_folder_and_its_log_loses_nothing(folder):
    plain.write(
        f"""
        shutil.rmtree(out := Path({folder}), ignore_errors=True)
        out.mkdir()
        log = open(out / "log", "w")
        print("header", file=log)
        with open("appended", "a") as file:
            print("header", file=file)
        """,
        """
        (out / f"weights{epoch}").write_text(str(epoch))
        print(epoch, file=log)
        with open("appended", "a") as file:
            print(epoch, file=file)
        """,
    )
    plain.resumed(plain.launch())
    (out,), epochs = Path().glob("out*"), list(map(str, range(8)))
    assert [(out / f"weights{epoch}").read_text() for epoch in epochs] == epochs
    assert (out / "log").read_text().split() == ["header", *epochs]
    assert Path("appended").read_text().split() == ["header", *epochs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "is_harmless"),
    [("delete from scores", False), ("select 1", True)],
)
def test_rows_that_the_set_up_removes_from_a_database_are_kept_elsewhere(statement, is_harmless):
    plain.write(
        f"""
        import sqlite3
        database = sqlite3.connect("scores.db")
        database.executescript("create table if not exists scores(epoch); {statement}")
        """,
        """
        with database:
            database.execute("insert into scores values (?)", [epoch])
        """,
    )
    done, copies = plain.resumed(plain.launch()), list(Path("memguard_logs").rglob("*.db"))
    epochs = []
    for path in (*sorted(copies), "scores.db"):
        with closing(sqlite3.connect(path)) as database:
            epochs += (epoch for (epoch,) in database.execute("select * from scores"))
    assert epochs == list(range(8))
    assert (not copies, "same weights" in done.stderr) == (is_harmless, is_harmless)
    assert all(str(copy) in done.stderr for copy in copies)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "writing", "reading"),
    [
        ("safetensors.numpy", "save_file({'x': np.array([n])}, 'best')", "load_file('best')['x']"),
        ("pyarrow.parquet", "write_table(pa.table({'x': [n]}), 'best')", "read_table('best')['x']"),
    ],
)
def test_a_file_that_the_set_up_replaces_in_native_code_is_put_back(module, writing, reading):
    pytest.importorskip(module)
    plain.write(
        f"""
        import numpy as np, pyarrow as pa, {module} as library
        def write(n):
            library.{writing}
        write(-1)
        """,
        "epoch == 1 and write(epoch)",
        f"print(library.{reading}[0])",
    )
    assert plain.resumed(plain.launch()).stdout == "1\n"


@pytest.mark.slow
def test_a_lambda_and_a_variable_of_the_environment_from_an_early_epoch_are_there_later():
    plain.write(
        "random.seed(0); decay = None",
        """
        if epoch == 1:
            os.environ["STAGE"], decay = "late", lambda weight, by=2: weight / by
        os.environ.update(os.environ.copy())
        stored = (path.read_bytes() for path in Path().rglob("*.notes"))
        assert not any(b"s3cr3t" in each for each in stored)
        if decay and os.environ.get("STAGE"):
            model["weight"] = decay(model["weight"])
        """,
        "print(model)",
    )
    assert plain.resumed(plain.launch(TOKEN="s3cr3t")).stdout == plain.unbroken()


@pytest.mark.slow
def test_a_cache_that_begins_empty_again_is_a_doubt():
    plain.write(
        """
        import functools
        @functools.cache
        def crop(number):
            return random.random()
        """,
        "model['weight'] += crop(0)",
    )
    done = plain.resumed(plain.launch())
    assert "may differ from an unbroken run's: the cache of crop" in done.stderr
    assert "same weights" not in done.stderr


@pytest.mark.slow
def test_a_later_fit_of_a_restarted_run_is_not_left_half_trained():
    later = """
        with memguard.watch(model, save=lambda: None, on_limit="restart") as guard:
            for _ in guard.epochs(range(999)):
                leak()
                guard.step()
        print("the end")
        """
    plain.write(after=later)
    done = plain.launch()
    assert (done.returncode, done.stdout) == (1, "")
    assert "RestartError" in done.stderr
    assert "would repeat its earlier fits" in done.stderr


def test_an_edited_script_is_not_resumed_until_it_is_as_it_was():
    plain.write("random.seed(0)", after="print(model)")
    assert plain.once().returncode == 75
    source = Path("train.py").read_text()
    Path("train.py").write_text(source.replace('"] += ', '"] -= '))
    refused = plain.once()
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "train.py has changed since the run began" in refused.stderr
    Path("train.py").write_text(source + "# only a comment\n")
    assert plain.resumed(plain.once()).stdout == plain.unbroken()


@pytest.mark.parametrize(
    ("before", "each_epoch", "reason"),
    first_only(
        ("rows = list(os.urandom(16))", "", "the set-up gave another rows"),
        ("rates = (n for n in range(99))", "next(rates)", "rates has changed in the fit"),
        ("log = None", "log = log or open('log', 'w')", "the fit has opened"),
    ),
    ids=["other data", "a generator", "a late file"],
)
def test_a_run_that_cannot_be_made_the_same_fails_and_says_why(before, each_epoch, reason):
    plain.write(before, each_epoch, "print('the end')")
    done = plain.launch()
    assert (done.returncode, done.stdout) == (1, "")
    assert reason in done.stderr
    assert "same weights" not in done.stderr


def test_a_loop_that_marks_no_steps_restarts_when_its_leak_is_first_confirmed():
    plain.write("random.seed(0)", after="print(model)")
    Path("train.py").write_text(Path("train.py").read_text().replace("guard.step()", ""))
    while (done := plain.once(ROOM="225")).returncode == 75:
        pass
    assert plain.resumed(done).stdout == plain.unbroken()


def test_a_halt_late_in_an_epoch_waits_for_its_end_if_that_fits():
    plain.write(
        """
        from memguard.guard.fit import Halt
        def leak():
            if (epoch, _) == (2, 6):
                guard._loop._monitor._notifier.halt = Halt(save=True)
        """
    )
    first = plain.once()
    assert first.returncode == 75, first.stderr
    assert "saved for restart 1, in epoch 3" in first.stderr


def test_an_epoch_that_never_fits_is_not_tried_without_end():
    plain.write()
    done = plain.launch(ROOM="30")
    assert done.returncode == 1
    assert "stopping and not restarting" in done.stderr
    assert "starting the program again" not in done.stderr


def test_after_one_stop_a_later_fit_with_no_room_raises():
    trials = """
        for trial in range(9):
            with memguard.watch(model, save=lambda: None, on_limit="stop") as search:
                for _ in search.epochs(range(25)):
                    leak()
                    search.step()
            print(search.stopped)
        """
    plain.write(trials)
    done = plain.once()
    assert done.stdout.split() == ["False", "False", "True"]
    assert "LimitError" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "store",
    [
        pytest.param("kept.append(mmap.mmap(-1, 2**23)); kept[-1].write(bytes(2**23))", id="freed"),
        pytest.param("kept += (b'x' * n for n in [2**16] * 99); pins += [bytes(999)]", id="malloc"),
    ],
)
def test_a_later_fit_that_had_its_room_back_is_only_stopped(store):
    program = f"""
    import mmap, memguard, psutil
    limit, pins = psutil.Process().memory_info().rss + 300 * 2**20, []
    for attempt in range(3):
        kept = []
        with memguard.watch(None, save=lambda: None, on_limit="stop", memory_limit=limit) as guard:
            for _ in guard.epochs(range(100)):
                {store}
                guard.step()
        print(guard.stopped)
    """
    done = run_python(write_program(program))
    assert done.stdout.split() == ["True"] * 3, done.stderr


def test_a_folder_that_takes_no_file_ends_in_a_stop_and_no_error():
    Path("file").touch()
    plain.write(after="print(guard.stopped)", options="save=lambda: None")
    done = plain.once(MEMGUARD_RUN_DIR="file/run")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert "saving for a restart failed" in done.stderr


@pytest.mark.slow
def test_a_launch_that_only_resumes_closes_with_the_whole_run():
    plain.write(each_epoch='epoch == 6 and "KILLED" in os.environ and os.kill(os.getpid(), 9)')
    assert "the run is unfinished" in plain.launch(KILLED="1", MEMGUARD_RUN_DIR="run").stderr
    done = plain.resumed(plain.launch(MEMGUARD_RUN_DIR="run"))
    assert "in 8 epochs, with 2 restarts" in done.stderr


@pytest.mark.slow
def test_a_run_that_was_killed_and_resumed_has_one_report_and_each_row_once():
    plain.write(
        'log = open("log", "a")',
        """
        print(epoch, file=log, flush=True)
        if epoch == 7 and "KILLED" in os.environ:
            os.kill(os.getpid(), 9)
        """,
        epochs=9,
    )
    assert [plain.once(KILLED="1").returncode for _ in range(2)] == [75, -9]
    plain.resumed(plain.once())
    report = memguard.load_report("run")
    assert report.outcome == "finished"
    assert "in 9 epochs, with 2 restarts" in str(report)
    assert Path("log").read_text().split() == list(map(str, range(9)))


@pytest.mark.parametrize("launcher", ["A shell", "Slurm"])
def test_the_manual_s_recipes_end_with_the_program_s_status(launcher):
    (row,) = re.findall(rf"^\| {launcher} \| `(.*?)`", (ROOT / "docs/limits.md").read_text(), re.M)
    stand_ins = """
        python() { [ -e ran ] && return $LAST; touch ran; return $FIRST; }
        srun() { "$@"; }
        scontrol() { echo "$1"; }
    """

    def status(first, last):
        Path("ran").unlink(missing_ok=True)
        command = ["bash", "-c", stand_ins + row.replace("\\|", "|")]
        variables = environment({"FIRST": str(first), "LAST": str(last)})
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        return done.stdout.strip() or done.returncode

    assert [status(0, 0), status(3, 0)] == [0, 3]
    assert status(75, 3) == (3 if launcher == "A shell" else "requeue")


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_a_state_that_resumes():
    """The program kills itself at one of the calls that the second save makes on files."""
    plain.write(
        """
        random.seed(0)
        history = []
        def count_or_kill(event, _):
            is_on_files = event.startswith(("open", "os.re", "os.mk", "os.rm", "shutil."))
            if is_on_files and hasattr(sys, "calls"):  # where no restart would carry it
                sys.calls += "."
                if sys.calls == os.environ.get("KILLED_AT"):
                    os.kill(os.getpid(), 9)
                os.write(1, b".")
        sys.addaudithook(count_or_kill)
        """,
        "history.append(epoch)",
        "print(model, history)",
        options="save=lambda: setattr(sys, 'calls', '')",
        epochs=14,
    )
    expected, points = plain.unbroken(), set()
    assert plain.once().returncode == 75
    shutil.copytree("run", "first")
    calls = len(plain.once().stdout)
    for eighth in range(8):
        moment = 1 + int(calls * (eighth + random.random()) / 8.5)
        shutil.rmtree("run")
        shutil.copytree("first", "run")
        assert plain.once(KILLED_AT="." * moment).returncode == -9, moment
        points.add(len(json.loads(Path("run/restart.json").read_text())["epochs"]))
        assert plain.resumed(plain.once(LEAKY="")).stdout == expected, moment
    assert points == {1, 2}  # kills came before and after the new point took the old one's place
