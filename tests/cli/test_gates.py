"""Budgets and comparisons, on logs that the tests write."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from memguard.cli.main import main
from memguard.records import Breakdown, Holder, Outcome, Peak, Phase
from memguard.records.units import MIB
from memguard.reporting.log.writer import LogWriter
from tests.programs import ROOT
from tests.reporting.made_up import finding, sample, summary

RELEASED = ROOT / "tests" / "reporting"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MEMGUARD_CONFIG", raising=False)


def log(root, peaks=None, holders=None, leaks=(), rank=0, beside=None, **facts):
    """Sizes are in MiB."""
    peaks = {"cpu": 500} | (peaks or {})
    facts["peaks"] = tuple(Peak(Phase.TRAIN, n * MIB, device) for device, n in peaks.items())
    facts["holders"] = tuple(Holder(path, n * MIB) for path, n in (holders or {}).items())
    samples = [replace(sample(0, rank=rank, devices=tuple(peaks)), **beside or {})]
    LogWriter(Path(root), "run", rank).write(samples, summary(*leaks, rank=rank, **facts))


def test_a_budget_is_for_each_device_and_names_the_holders(capsys):
    log("memguard_logs", {"cuda:0": 900}, {"lookup": 120})
    assert main(["report", "--fail-above", "900MiB"]) == 0
    assert "budget" not in capsys.readouterr().out
    assert main(["report", "--fail-above", "450MiB"]) == 1
    _, host, card = capsys.readouterr().out.split("\n\n")
    assert "cpu peaked at 500.0 MiB during training, 50.0 MiB above the budget" in host
    assert "120.0 MiB  lookup" in host
    assert "18.0 MiB  parameters" in host
    assert card.startswith("memguard: cuda:0 peaked at 900.0 MiB")
    assert "lookup" not in card


def with_shared(size):
    return {"breakdown": {"cpu": Breakdown(sample(0).memory["cpu"].resident + size * MIB)}}


@pytest.mark.parametrize("beside", [{"workers": 300 * MIB}, with_shared(300)])
def test_workers_and_shared_memory_count_against_a_budget_and_a_baseline(beside, capsys):
    log("before", beside=with_shared(0))
    log("after", beside=beside)
    assert main(["report", "after", "--fail-above", "700MiB"]) == 1
    assert "cpu peaked at 800.0 MiB" in capsys.readouterr().out
    assert main(["compare", "before", "after", "--fail-above", "10%"]) == 1


def test_shared_memory_is_not_held_against_a_log_that_could_not_show_it():
    log("before")
    log("after", beside=with_shared(300))
    assert main(["compare", "before", "after", "--fail-above", "10%"]) == 0


def test_a_budget_leaves_json_whole(capsys):
    log("memguard_logs")
    assert main(["report", "--json", "--fail-above", "1MiB"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["outcome"] == "finished"
    assert "above the budget" in printed.err


def test_a_run_that_died_does_not_pass_a_budget(capsys):
    log("memguard_logs", outcome=Outcome.OUT_OF_MEMORY)
    assert main(["report", "--fail-above", "2GiB"]) == 2
    assert "the run ran out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["600", "0.1", "lots", "-5%", "nan%", "1,5GiB", ""])
def test_a_bad_limit_is_echoed(text, capsys):
    assert main(["report", f"--fail-above={text}"]) == 2
    assert main(["compare", "a", "b", f"--fail-above={text}"]) == 2
    assert capsys.readouterr().err.count(f"got {text!r}") == 2


@pytest.mark.parametrize(("allowed", "status"), [("19%", 1), ("20%", 0), ("99MiB", 1), ("1GB", 0)])
def test_a_rise_is_allowed_as_a_share_or_a_size(allowed, status):
    log("before")
    log("after", {"cpu": 600})
    assert main(["compare", "before", "after", "--fail-above", allowed]) == status
    assert main(["compare", "after", "before", "--fail-above", allowed]) == 0
    assert main(["compare", "before", "after"]) == 0


def test_the_largest_change_comes_first(capsys):
    log("before", holders={"same": 900, "gone": 40, "lookup": 50})
    heavier = {"cpu": Breakdown(baseline=300 * MIB, parameters=22 * MIB, other_tensors=28 * MIB)}
    log("after", {"cpu": 800}, {"same": 900, "lookup": 350}, [finding()], breakdown=heavier)
    main(["compare", "before", "after"])
    title, _, *rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert title == "memguard: the peak on cpu rose by 300.0 MiB (60.0%)"
    assert rows[1:4] == [
        "grows 0 B 4.0 MiB +4.0 MiB model.val_outputs, per epoch",
        "holder 50.0 MiB 350.0 MiB +300.0 MiB lookup",
        "holder 40.0 MiB 0 B -40.0 MiB gone",
    ]
    assert rows[-1] == "part 18.0 MiB 22.0 MiB +4.0 MiB parameters"
    main(["compare", "before", "after", "--json"])
    first = json.loads(capsys.readouterr().out)["holders"][0]
    assert (first["path"], first["before_bytes"], first["after_bytes"]) == (
        "lookup",
        50 * MIB,
        350 * MIB,
    )


def test_the_hosts_noise_is_no_change_and_a_device_has_none(capsys):
    log("before", {"cuda:0": 900})
    log("again", {"cpu": 515, "cuda:3": 900})
    log("after", {"cuda:0": 901})
    assert main(["compare", "before", "again", "--fail-above", "0%"]) == 0
    assert "the two runs are equal" in capsys.readouterr().out
    assert main(["compare", "before", "after", "--fail-above", "0%"]) == 1


def test_a_holder_that_only_misses_a_full_list_is_no_change(capsys):
    large = {f"table_{n}": 50 for n in range(19)}
    log("before", holders=large | {"one": 10})
    log("after", holders=large | {"other": 10})
    main(["compare", "before", "after"])
    assert "the two runs are equal" in capsys.readouterr().out


@pytest.mark.parametrize(("phase", "is_equal"), [(Phase.OUTSIDE, True), (Phase.TRAIN, False)])
def test_a_holder_that_a_walk_outside_any_fit_came_too_early_for_is_no_change(
    phase, is_equal, capsys
):
    for name, size in {"before": 0, "after": 100}.items():
        parts = {"cpu": Breakdown(baseline=400 * MIB, other_tensors=size * MIB)}
        log(name, holders={"table": size} if size else {}, beside={"phase": phase}, breakdown=parts)
    main(["compare", "before", "after"])
    assert ("the two runs are equal" in capsys.readouterr().out) is is_equal


def test_the_rank_that_needs_most_counts(capsys):
    for root, second in (("before", 700), ("after", 1000)):
        log(root, {"cuda:0": 800})
        log(root, {"cuda:1": second}, rank=1)
    assert main(["compare", "before", "after", "--fail-above", "10%"]) == 1
    assert "cuda:1 (rank 1) rose by 200.0 MiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"peaks": {"cuda:0": 900}}, "a run on the host alone with one on 1 cuda device"),
        ({"rank": 1}, "a run of 1 rank with one of 2 ranks"),
        ({"outcome": Outcome.OUT_OF_MEMORY}, "after/run: the run ran out of memory"),
        ({"outcome": Outcome.STOPPED}, "after/run: memguard stopped the run"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(other, reason, capsys):
    log("before")
    if "rank" in other:
        log("after")
    log("after", **other)
    assert main(["compare", "before", "after"]) == 2
    assert reason in capsys.readouterr().err


def test_logs_of_every_released_format_are_compared(capsys):
    first, second = (str(RELEASED / f"format-{n}.jsonl") for n in (1, 2))
    assert main(["compare", second, first, "--fail-above", "10%"]) == 1
    printed = capsys.readouterr().out
    assert "judged by their samples" in printed
    assert "-7.0 MiB  outputs" in printed
    assert main(["report", first, "--fail-above", "340MiB"]) == 1
    assert main(["report", first, "--fail-above", "360MiB"]) == 0
