import ast
import dataclasses
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from memguard.records import FixResult, Kind, Outcome, Status
from memguard.reporting.text import format_closing, format_finding
from tests.reporting.made_up import FORECAST, HOSTILE, SPILL, finding, summary


def row(text, label):
    return next(line[10:] for line in text.splitlines() if line.startswith(f"  {label} "))


def test_a_confirmed_finding_names_holder_rate_line_phase_and_remedy():
    assert format_finding(finding()).splitlines() == [
        "memguard: validation-leak: model.val_outputs grows 4.0 MiB per epoch",
        "  where   train.py:41, in validation_step, during validation",
        "  holds   28.0 MiB on cpu in 56 tensors, rising for 6 epochs",
        "  help    clear the list at the end of on_validation_epoch_end",
        '  fix     fix="safe" moves it to disk and keeps every value',
        '  ignore  if this is intended, set ignore=["model.val_outputs"]',
    ]


@pytest.mark.parametrize(
    ("changes", "ending"),
    [
        ({"growth_bytes": 0}, "model.val_outputs keeps 28.0 MiB"),
        ({"status": Status.FIXED}, "grew 4.0 MiB per epoch (fixed)"),
        ({"status": Status.SETTLED}, "stopped growing at 28.0 MiB (settled)"),
        ({"status": Status.SUSPECTED, "growth_per": "fit"}, "grows 4.0 MiB per fit (suspected)"),
        ({"holder": None, "kind": Kind.NATIVE_GROWTH}, "known holder grows 4.0 MiB per epoch"),
        ({"holder": None, "kind": Kind.BATCH_SPIKE, "growth_bytes": 0}, "the peak by 28.0 MiB"),
        ({"rank": 1}, "per epoch on rank 1"),
        ({"ranks": (0, 2)}, "per epoch on ranks 0, 2"),
        ({"ranks": tuple(range(64))}, "per epoch on ranks 0-63"),
    ],
)
def test_the_headline_fits_the_finding(changes, ending):
    assert format_finding(finding(**changes)).splitlines()[0].endswith(ending)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"epoch": 40, "before_end": True}, "near epoch 40 (before the run ends at epoch 100)"),
        ({"epoch": None, "planned_epochs": None, "before_end": None}, "after 3,840 more epochs, "),
        ({"planned_epochs": None, "before_end": None}, "near epoch 3,850, in about 11 h"),
        ({"seconds": 1e13, "before_end": None}, " days"),
    ],
)
def test_the_forecast_is_given_in_epochs_and_clock_time(changes, expected):
    limit = row(format_finding(finding(forecast=replace(FORECAST, **changes))), "limit")
    assert limit.startswith("16.0 GiB (cgroup) is reached ")
    assert expected in limit


@pytest.mark.parametrize(
    ("planned", "end"), [(100, ", which ends at epoch 100"), (None, ""), (0.3, ""), (2.5, "")]
)
def test_a_limit_beyond_the_end_of_the_run_is_said_not_to_be_reached(planned, end):
    text = format_finding(finding(forecast=replace(FORECAST, planned_epochs=planned)))
    assert row(text, "limit") == (
        f"16.0 GiB (cgroup) is not reached in this run{end}; "
        "a longer one would reach it near epoch 3,850"
    )


def test_a_bounded_note_states_its_bound_and_gives_no_advice():
    note = finding(status=Status.BOUNDED, bound="train.py:43 caps it at 100 entries")
    assert format_finding(note).splitlines()[3:] == ["  bound   train.py:43 caps it at 100 entries"]
    assert format_closing(summary(note), None) == (
        "memguard: no leak found in 7 epochs; model.val_outputs grows 4.0 MiB per epoch (bounded)"
    )


def test_a_fixed_finding_shows_what_was_measured_and_keeps_the_remedy():
    declined = FixResult("detach", False, "the graph is live")
    text = format_finding(finding(status=Status.FIXED, fixes=(SPILL, declined), forecast=FORECAST))
    assert text.splitlines()[3:] == [
        "  help    clear the list at the end of on_validation_epoch_end",
        "  fix     spill freed 28.0 MiB, 528.0 MiB -> 500.0 MiB: moved 56 tensors",
        "  fix     detach declined: the graph is live",
    ]


@pytest.mark.parametrize("holder", ["model.net[*].{mean,var}", "cache['a: #b']", HOSTILE])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_ignore_line_names_the_holder_in_python_and_in_yaml(holder, encoding):
    line = row(format_finding(finding(holder=holder)), "ignore")
    value = line.partition("ignore=")[2].encode(encoding, "backslashreplace")
    assert yaml.safe_load(value) == ast.literal_eval(value.decode()) == [holder]


def test_with_no_holder_the_ignore_line_names_the_kind():
    text = format_finding(finding(holder=None, kind=Kind.NATIVE_GROWTH))
    assert row(text, "ignore").endswith('ignore=["native-growth"]')


@pytest.mark.parametrize(
    ("holder", "words"),
    [
        ("load.<locals>.rows[*]", "rows[*] (in load)"),
        ("{load.<locals>.a,load.<locals>.b}.rows", "{a,b}.rows (in load)"),
        ("{kept,load.<locals>.b}.rows", "{kept, b (in load)}.rows"),
        ("log.{<closure>.a,<closure>.b}", "{a,b} (captured by log)"),
        ("log.<closure>.{a,b}", "{a,b} (captured by log)"),
        ("Log.add.<default>.rows", "rows (a default argument of Log.add)"),
        ("main.<locals>.log.<closure>.rows", "rows (captured by log (in main))"),
        ("<registered main.<locals>.f>.<closure>.rows", "rows (captured by the callback f)"),
        ("sys.last_traceback.<locals>.big", "big (in the last error's traceback)"),
        ("error.__traceback__.<locals>[*]", "the variables in error.__traceback__"),
        ("cache[<hidden>].rows", "cache[<hidden>].rows"),
    ],
)
def test_a_variable_out_of_reach_is_put_in_words_and_its_pattern_stays_exact(holder, words):
    text = format_finding(finding(holder=holder))
    assert f": {words} grows" in text.splitlines()[0]
    assert row(text, "ignore").endswith(f'["{holder}"]')


@pytest.mark.parametrize(
    ("left", "words"),
    [(0.2, "within one more step"), (1.2, "within one more step"), (7, "after 7 more steps")],
)
def test_a_near_limit_is_counted_in_good_english(left, words):
    forecast = dataclasses.replace(FORECAST, left=left, epoch=None)
    assert words in row(format_finding(finding(forecast=forecast, growth_per="step")), "limit")


def test_names_cannot_control_the_terminal():
    text = format_finding(finding(holder=HOSTILE, function=HOSTILE, evidence=HOSTILE))
    assert len(text.splitlines()) == len(format_finding(finding()).splitlines())
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[31m\n\u202e" in text


def test_paths_below_the_working_directory_are_short():
    text = format_finding(finding(location=f"{Path.cwd() / 'train.py'}:3"))
    assert row(text, "where").startswith("train.py:3,")


@pytest.mark.parametrize("findings", [(), (finding(status=Status.SETTLED),)])
def test_a_healthy_run_closes_with_one_line(findings):
    closing = format_closing(summary(*findings, remarks=("no NVML",)), Path("logs"))
    assert closing == "memguard: no leak found in 7 epochs"


def test_a_suspicion_fits_in_the_closing_line():
    assert format_closing(summary(finding(status=Status.SUSPECTED), fits=3), None) == (
        "memguard: no leak confirmed in 7 epochs over 3 fits; "
        "model.val_outputs grows 4.0 MiB per epoch (suspected)"
    )


@pytest.mark.parametrize(
    ("run", "verdict"),
    [
        (summary(finding(status=Status.SETTLED), warned=True), "no leak is still growing"),
        (summary(warned=True), "no leak confirmed"),
        (summary(outcome=Outcome.KILLED), "no leak confirmed"),
        (summary(epochs=0, watched=False), "nothing was watched: there were no epochs and no"),
    ],
    ids=["a leak that stopped", "memory ran low", "it died", "an empty block"],
)
def test_there_is_no_all_clear_after_a_warning_or_without_watching(run, verdict):
    assert format_closing(run, None).startswith(f"memguard: {verdict}")


def test_a_stopped_run_closes_with_its_leaks_checkpoint_and_log():
    stopped = summary(finding(), outcome=Outcome.STOPPED, remarks=("saved last.ckpt",))
    assert format_closing(stopped, Path("logs")).splitlines() == [
        "memguard: 1 leak confirmed in 7 epochs; memguard stopped the run",
        "  leak    validation-leak: model.val_outputs grows 4.0 MiB per epoch",
        "  note    saved last.ckpt",
        "  log     logs",
    ]


def test_a_forecast_that_is_far_sooner_than_the_rate_gives_its_own_pace():
    limit = row(format_finding(finding(forecast=replace(FORECAST, left=384))), "limit")
    assert limit.endswith("; all under this limit lately grew 40.0 MiB per epoch")
