import json
import pickle
import sys
from pathlib import Path

import pytest

from memguard.records import Death, DeathCause, Holder, Kind, Outcome, Phase, Status, Summary
from memguard.records.units import MIB
from memguard.reporting.report import Report
from tests.reporting.made_up import FORECAST, SPILL, finding, sample, summary


def test_no_summaries_give_an_empty_report():
    report = Report.merge([])
    assert (report.findings, report.notes, report.breakdown, report.samples) == ([], [], {}, [])
    assert str(report) == "memguard: nothing has been measured yet"


def test_confirmed_and_fixed_are_findings_and_the_rest_notes():
    report = Report.merge([summary(*(finding(holder=str(s), status=s) for s in Status))])
    assert [each.status for each in report.findings] == ["confirmed", "fixed"]
    assert [each.status for each in report.notes] == ["suspected", "bounded", "settled"]


def test_a_cause_shared_by_ranks_is_said_once():
    report = Report.merge(
        [
            summary(finding(device="cuda:2"), rank=2),
            summary(finding(device="cuda:0", status=Status.SUSPECTED)),
            summary(rank=1),
        ]
    )
    (shared,) = report.findings
    assert (shared.ranks, shared.rank, report.notes) == ((0, 2), 2, [])
    assert str(report).count("on ranks 0, 2") == 1
    assert "in 7 epochs" in str(report)
    assert list(report.breakdown) == ["cpu", "cpu (rank 1)", "cpu (rank 2)"]


def test_rank_zero_is_named_only_in_a_distributed_run():
    assert "rank" not in str(Report.merge([summary(finding())]))
    assert "on rank 0" in str(Report.merge([summary(finding()), summary(rank=1)]))


def test_one_process_with_two_leaking_devices_keeps_both():
    native = [finding(kind=Kind.NATIVE_GROWTH, holder=None, device=f"cuda:{n}") for n in (0, 1)]
    assert [f.device for f in Report.merge([summary(*native)]).findings] == ["cuda:0", "cuda:1"]


def test_call_sites_add_up_and_ranks_do_not():
    report = Report.merge(
        [
            summary(finding(), overhead_seconds=1.0, remarks=("no NVML",)),
            summary(finding(), overhead_seconds=2.0, remarks=("no NVML",)),
            summary(rank=1, overhead_seconds=2.5),
        ]
    )
    assert report.overhead_seconds == 3.0
    assert report.remarks == ["no NVML"]
    assert [each.ranks for each in report.findings] == [(0,)]
    assert "in 14 epochs over 2 fits" in str(report)


def test_a_killed_rank_decides_the_outcome_and_is_described():
    dead = summary(
        rank=1, outcome=Outcome.KILLED, phase=Phase.VALIDATION, holders=(Holder("cache", 9 * MIB),)
    )
    report = Report.merge([summary(outcome=Outcome.FAILED), dead], [sample(0, rank=1)])
    assert report.outcome == "killed"
    assert "seen during validation (rank 1), cpu at 1.0 GiB of 16.0 GiB (cgroup)" in str(report)
    assert "9.0 MiB  cache" in str(report)


def test_a_report_becomes_json_and_pickles():
    leak = finding(forecast=FORECAST, fixes=(SPILL,))
    report = Report.merge([summary(leak)], [sample(1), sample(0)], Path("logs"))
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data["findings"][0]["forecast"]["limit"]["source"] == "cgroup"
    assert [each["step"] for each in data["samples"]] == [0, 10]
    assert (data["outcome"], data["log_dir"]) == ("finished", "logs")
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_notebook_gets_a_small_fragment_with_no_script():
    bundle = Report.merge([summary(finding())], [sample(0)])._repr_mimebundle_(include=None)
    assert "model.val_outputs" in bundle["text/html"]
    assert "<script" not in bundle["text/html"]
    assert len(bundle["text/html"]) < 20_000


def test_without_jinja_a_notebook_gets_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    report = Report.merge([summary(finding())])
    assert report._repr_mimebundle_() == {"text/plain": str(report)}


@pytest.mark.parametrize("module", ["jinja2", "plotly.offline"])
def test_html_says_what_to_install(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install Jinja2 plotly$"):
        Report.merge([]).to_html()


def test_a_death_counts_only_if_no_later_process_took_the_run_up():
    def dying(at):
        death = Death(DeathCause.KEPT, time=at)
        return Summary(outcome=Outcome.OUT_OF_MEMORY, death=death, seconds=3)

    resumed = Summary(outcome=Outcome.FINISHED, resumed_at=50)
    before, after = (Report.merge([dying(at), resumed]) for at in (40, 60))
    assert (before.outcome, before.death) == ("finished", None)
    assert (after.outcome, after.death.cause) == ("out of memory", "kept")


@pytest.mark.parametrize("outcome", [Outcome.RESTARTED, Outcome.STOPPED])
def test_a_restart_overtakes_the_forecast(outcome):
    (leak,) = Report.merge([summary(finding(forecast=FORECAST), outcome=outcome)]).findings
    assert (leak.forecast is None) == (outcome == Outcome.RESTARTED)


@pytest.mark.parametrize(
    ("rank", "mebibytes", "status"),
    [(0, 20, "settled"), (0, 40, "suspected"), (1, 20, "suspected")],
)
def test_a_short_last_process_does_not_reopen_what_settled_before(rank, mebibytes, status):
    before = summary(finding(status=Status.SETTLED), outcome=Outcome.RESTARTED)
    doubt = finding(status=Status.SUSPECTED, retained_bytes=mebibytes * MIB)
    (note,) = Report.merge([before, summary(doubt, rank=rank, resumed_at=9)]).notes
    assert note.status == status
