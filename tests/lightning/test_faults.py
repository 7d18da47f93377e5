"""Whatever goes wrong in memguard or around it, the user's run goes on as it would have."""

import importlib
import re
import sys
import warnings
from pathlib import Path

import pytest

import memguard
from tests.findings import the_finding
from tests.lightning.tiny import BATCHES, KeepsValidationOutputs, fit, torch, weights

MemGuard = pytest.importorskip("memguard.lightning").MemGuard

PARTS = [
    "measure.counters.reader:Counters.read",
    "measure.counters.limits:HostLimits.read",
    "guard.probes.spikes:Spikes.begin_batch",
    "measure.walk.walker:Walk.run",
    "measure.walk.resolve:Resolver.level",
    "guard.probes.source:usage_search",
    "guard.cycle:assess",
    "analysis.waste:stale_state",
    "analysis.kinds.validation_leak:fits",
    "analysis.limit_risk:LimitRisk.danger",
    "fixes.spill.spiller:Spiller.spill",
    "reporting.text:format_finding",
    "reporting.text:format_closing",
    "reporting.log.writer:LogWriter.write",
    "lightning.trainer:describe",
    "lightning.trainer:log",
]


def break_(part, monkeypatch):
    def fail(*_, **__):
        raise ZeroDivisionError("injected")

    module, _, name = part.partition(":")
    importlib.import_module(f"memguard.{module}")
    monkeypatch.setattr(f"memguard.{module}.{name}", fail)


def fit_and_listen(guard):
    """The final weights, and memguard's warnings about itself."""
    model = KeepsValidationOutputs()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(model, *filter(None, [guard]))
    assert trainer.global_step == 8 * BATCHES
    said = [str(w.message) for w in caught if w.category is memguard.MemGuardWarning]
    return weights(model), said


@pytest.mark.parametrize("part", PARTS)
def test_a_fault_gives_one_warning_and_training_goes_on(part, monkeypatch):
    monkeypatch.delenv("MEMGUARD_STRICT")
    break_(part, monkeypatch)
    final, said = fit_and_listen(MemGuard(fix="safe", metrics=True))
    assert len(said) == 1, said
    assert "ZeroDivisionError: injected" in said[0]
    assert final == fit_and_listen(None)[0]


def test_a_fault_does_not_end_a_run_that_turns_warnings_into_errors(monkeypatch, capsys):
    monkeypatch.delenv("MEMGUARD_STRICT")
    break_("measure.walk.walker:Walk.run", monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", memguard.MemGuardWarning)
        assert fit(KeepsValidationOutputs(), MemGuard()).global_step == 8 * BATCHES
    assert "injected" in capsys.readouterr().err


def test_in_these_tests_a_fault_raises(monkeypatch):
    break_("measure.walk.walker:Walk.run", monkeypatch)
    with pytest.raises(ZeroDivisionError):
        fit(KeepsValidationOutputs(), MemGuard())


def test_a_log_folder_that_cannot_be_made():
    Path("a_file").touch()
    guard = MemGuard(log_dir="a_file/logs")
    (warning,) = fit_and_listen(guard)[1]
    assert "writing the log failed" in warning
    assert the_finding(guard).holder == "model.kept"


def test_a_full_disk(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("memguard.reporting.log.writer.LogWriter.write", full)
    guard = MemGuard(log_dir="logs")
    (warning,) = fit_and_listen(guard)[1]
    assert "No space left" in warning
    assert the_finding(guard).holder == "model.kept"


def test_a_debugger_tracing_the_users_frames_loses_no_variable():
    seen = set()

    def tracer(frame, event, argument):
        if frame.f_code.co_filename != __file__:
            return None
        seen.update(frame.f_locals)
        return tracer

    def program():
        guard, counter = MemGuard(), 0
        fit(KeepsValidationOutputs(), guard)
        counter += 1
        return guard, counter

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        guard, counter = program()
    finally:
        sys.settrace(previous)
    assert (the_finding(guard).holder, counter) == ("model.kept", 1)
    assert "counter" in seen


class RunsOut(KeepsValidationOutputs):
    def during_validation(self):
        super().during_validation()
        if self.current_epoch == 2:
            torch.empty(2**60, dtype=torch.uint8)


def test_out_of_memory_is_explained_and_the_users_error_passes_unchanged(capsys):
    with pytest.raises(RuntimeError, match="allocate") as caught:
        fit(RunsOut(), MemGuard())
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    said = capsys.readouterr().err
    assert re.search(r"memguard: out of memory .*\n  where .*during validation", said)
    assert "7.0 MiB in model.kept" in said
    assert memguard.load_report("memguard_logs").outcome == "out of memory"


def test_so_is_a_failure_before_the_first_step(capsys):
    class CannotBeginTraining(KeepsValidationOutputs):
        def configure_optimizers(self):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="allocate"):
        fit(CannotBeginTraining(), guard := MemGuard())
    assert guard.report.death.function == "configure_optimizers"
    assert capsys.readouterr().err.count("memguard: out of memory") == 1


def test_any_other_error_passes_in_silence(capsys):
    class Fails(KeepsValidationOutputs):
        def during_training(self, loss):
            raise KeyError("mine")

    guard = MemGuard()
    with pytest.raises(KeyError, match="mine"):
        fit(Fails(), guard)
    assert guard.report.outcome == "failed"
    assert "memguard" not in capsys.readouterr().err
