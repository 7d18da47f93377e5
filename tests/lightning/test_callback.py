"""The callback as a citizen of a Trainer: quiet, invisible, and obedient to its options."""

import copy
import csv
import gc
import importlib
import linecache
import pickle
import random
import sys
import warnings
import weakref
from pathlib import Path

import pytest

import memguard
from memguard.records.units import MIB
from tests.findings import the_finding
from tests.lightning.tiny import (
    BATCHES,
    PACKAGES,
    QUIET,
    KeepsValidationOutputs,
    L,
    Model,
    Steps,
    digest,
    fit,
    loader,
    make_trainer,
    mebibytes,
    stream,
    torch,
    weights,
)

MemGuard = pytest.importorskip("memguard.lightning").MemGuard


@pytest.mark.parametrize("name", PACKAGES)
def test_one_class_serves_each_package(name):
    package = importlib.import_module(name)

    class Leaks(Steps, package.LightningModule):
        def during_validation(self):
            self.kept.append(mebibytes(1))

    guard = MemGuard()
    package.Trainer(callbacks=guard, max_epochs=7, **QUIET).fit(Leaks(), loader(), loader(1))
    assert the_finding(guard).holder == "model.kept"


def test_watching_changes_no_weight_random_stream_or_checkpoint():
    def outcome(*guard):
        random.seed(0)
        model = KeepsValidationOutputs()
        trainer = fit(model, *guard, enable_checkpointing=True)
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
        streams = digest([torch.get_rng_state()]), random.getstate()
        return weights(model), streams, list(saved), list(saved["callbacks"])

    assert outcome(MemGuard()) == outcome()


@pytest.mark.slow
def test_two_hundred_epochs_with_lightnings_defaults_draw_one_line(capsys):
    guard = MemGuard()
    with warnings.catch_warnings():
        warnings.simplefilter("error", memguard.LeakWarning)
        L.Trainer(accelerator="cpu", max_epochs=200, callbacks=[guard]).fit(
            Model(), loader(2), loader(1)
        )
    said = [line for line in capsys.readouterr().err.splitlines() if "memguard:" in line]
    assert [line[line.index("memguard:") :] for line in said] == [
        "memguard: no leak found in 200 epochs"
    ]
    assert not Path("memguard_logs").exists()


def test_a_list_that_stops_growing_ends_as_settled():
    class FillsUp(Model):
        def on_train_epoch_end(self):
            if self.current_epoch < 20:
                self.kept.append(mebibytes(1))

    guard = MemGuard()
    fit(FillsUp(), guard, max_epochs=50)
    assert guard.report.findings == []
    assert [(note.holder, note.status) for note in guard.report.notes] == [
        ("model.kept", "settled")
    ]


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_epoch_end"])
def test_the_users_own_clean_up_is_seen(hook):
    # Outside a class, this line would pass for a bound on the ``kept`` of every test's model.
    class Cleans(KeepsValidationOutputs):
        def clean(self):
            self.kept.clear()

    setattr(Cleans, hook, Cleans.clean)
    guard = MemGuard()
    fit(Cleans(), guard)
    assert guard.report.findings + guard.report.notes == []


def test_validation_outputs_that_the_epochs_end_clears_are_no_leak_inside_it():
    class Clears(KeepsValidationOutputs):
        def on_train_epoch_end(self):
            self.kept.clear()

    guard = MemGuard(on_leak="raise")
    fit(Clears(), guard, data=loader(40), val_check_interval=0.1, max_epochs=3)
    assert guard.report.findings == []


def test_predictions_over_a_stream_are_no_leak():
    class Predicts(Model):
        def predict_step(self, batch, batch_idx):
            return mebibytes(1)

    assert len(make_trainer(MemGuard(on_leak="raise")).predict(Predicts(), stream(200))) == 200


def test_prediction_is_not_called_validation():
    class Predicts(Model):
        def predict_step(self, batch, batch_idx):
            self.kept.append(mebibytes(1))

    make_trainer(guard := MemGuard()).predict(Predicts(), loader(64), return_predictions=False)
    assert "during prediction" in str(guard.report)
    assert "during validation" not in str(guard.report)


def test_a_leak_warns_once_and_shows_how_to_ignore_it():
    with pytest.warns(memguard.LeakWarning) as caught:
        fit(KeepsValidationOutputs(), MemGuard(), max_epochs=12)
    (warning,) = [w for w in caught if w.category is memguard.LeakWarning]
    assert 'ignore=["model.kept"]' in str(warning.message)
    assert "self.kept.append" in linecache.getline(warning.filename, warning.lineno)
    guard = MemGuard(ignore="model.kept")
    fit(KeepsValidationOutputs(), guard, max_epochs=12)
    assert guard.report.findings + guard.report.notes == []


def test_on_leak_raise():
    with pytest.raises(memguard.LeakError, match=r"model\.kept grows") as caught:
        fit(KeepsValidationOutputs(), MemGuard(on_leak="raise"), max_epochs=50)
    assert [finding.kind for finding in caught.value.findings] == ["validation-leak"]


def test_on_leak_raise_when_only_the_last_epoch_confirms():
    with pytest.raises(memguard.LeakError):
        fit(KeepsValidationOutputs(), MemGuard(on_leak="raise"), max_epochs=6)


def test_on_leak_stop():
    guard = MemGuard(on_leak="stop")
    trainer = fit(KeepsValidationOutputs(), guard, max_epochs=50)
    assert trainer.global_step == 3 * BATCHES + 1
    assert guard.report.outcome == "stopped"


def test_a_short_fit_says_so_and_a_clean_evaluation_says_nothing(capsys):
    model = Model()
    fit(model, MemGuard(), max_epochs=5).validate(model, loader(), verbose=False)
    said = [line for line in capsys.readouterr().err.splitlines() if "memguard" in line]
    assert said == ["memguard: too short to judge growth in 5 epochs"]


def test_a_disabled_guard_is_inert(capsys):
    guard = MemGuard(enabled=False, on_leak="raise")
    fit(KeepsValidationOutputs(), guard)
    assert (guard.report.findings, guard.report.samples) == ([], [])
    assert "memguard" not in capsys.readouterr().err


def test_the_breakdown_tells_parameters_from_what_is_merely_kept():
    guard, model = MemGuard(), KeepsValidationOutputs()
    fit(model, guard, num_sanity_val_steps=0)
    host = guard.report.breakdown["cpu"]
    assert host.parameters == sum(p.nbytes for p in model.parameters())
    assert host.buffers == sum(b.nbytes for b in model.buffers())
    assert host.optimizer_state == pytest.approx(2 * host.parameters, rel=0.02)
    assert host.other_tensors == pytest.approx(16 * MIB, rel=0.01)
    assert host.baseline > 0


def test_the_model_dies_while_the_callback_lives_on():
    guard, model = MemGuard(fix="safe"), KeepsValidationOutputs()
    fit(model, guard)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert the_finding(guard).holder == "model.kept"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_a_callback_can_be_copied_in_the_middle_of_a_fit(clone):
    guard, copies = MemGuard(patience=3), []
    copier = L.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: copies.append(clone(guard)))
    fit(Model(), guard, copier, max_epochs=1)
    fit(KeepsValidationOutputs(), copies[0], max_epochs=4)
    assert the_finding(copies[0]).holder == "model.kept"


@pytest.mark.parametrize(("saved_with", "resumed_with"), [(True, False), (False, True)])
def test_a_checkpoint_resumes_with_and_without_memguard(saved_with, resumed_with):
    fit(Model(), *[MemGuard()] * saved_with, max_epochs=2).save_checkpoint("at2.ckpt")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*MemGuard.*")
        trainer = fit(Model(), *[MemGuard()] * resumed_with, max_epochs=4, ckpt_path="at2.ckpt")
    assert trainer.global_step == 4 * BATCHES


def test_a_resume_in_the_middle_of_an_epoch_is_watched():
    saver = L.callbacks.ModelCheckpoint(".", "middle", every_n_train_steps=2)
    fit(Model(), saver, max_steps=2, enable_checkpointing=True)
    guard = MemGuard()
    fit(KeepsValidationOutputs(), guard, ckpt_path="middle.ckpt")
    assert the_finding(guard).holder == "model.kept"


@pytest.mark.parametrize("other", [{}, {"patience": 3}], ids=["alike", "different"])
def test_two_guards_at_once_both_see_only_the_users_leak(other):
    guards = MemGuard(), MemGuard(**other)
    fit(KeepsValidationOutputs(), *guards)
    assert [the_finding(guard).holder for guard in guards] == ["model.kept"] * 2


def test_fits_from_different_lines_have_different_histories():
    first, second = MemGuard(), MemGuard()
    fit(KeepsValidationOutputs(), first)
    fit(Model(), second)
    assert (len(first.report.findings), second.report.findings) == (1, [])


class Logs(Model):
    def during_training(self, loss):
        self.log("loss", loss)


def test_metrics_reach_the_csv_logger_and_leave_the_users_rows_alone():
    def rows(name, *guard):
        fit(Logs(), *guard, logger=L.loggers.CSVLogger(".", name), log_every_n_steps=1)
        with open(f"{name}/version_0/metrics.csv") as file:
            return [{k: v for k, v in row.items() if v} for row in csv.DictReader(file)]

    guarded = rows("guarded", MemGuard(metrics=True))
    ours = [row for row in guarded if "memguard/host_in_use_mib" in row]
    ends = list(range(BATCHES - 1, 8 * BATCHES, BATCHES))
    assert [int(row["step"]) for row in ours] == [*ends, ends[-1]]
    assert [row for row in guarded if row not in ours] == rows("bare")


def test_metrics_go_out_inside_a_long_epoch():
    from tests.lightning import tiny

    options = {**tiny.QUIET, "logger": L.loggers.CSVLogger(".", "long"), "limit_val_batches": 0}
    trainer = L.Trainer(**options, max_epochs=1, callbacks=[MemGuard(metrics=True)])
    trainer.fit(KeepsValidationOutputs(), tiny.loader(120))
    with open("long/version_0/metrics.csv") as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["memguard/leaks"]]
    assert steps[0] < steps[-1] == 119


def test_metrics_reach_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = L.loggers.TensorBoardLogger(".")
    fit(KeepsValidationOutputs(), MemGuard(metrics=True), logger=logger)
    leaks = events.EventAccumulator(logger.log_dir).Reload().Scalars("memguard/leaks")
    assert [event.value for event in leaks] == [0] * 3 + [1] * 6


class WithData(KeepsValidationOutputs):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(1)


@pytest.mark.parametrize(
    "init_args",
    ["{patience: 3, fix: off, min_growth: 1e5, ignore: cache, overhead: 2%}", "{config: own.yaml}"],
)
def test_lightning_cli(init_args, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("own.yaml").write_text("patience: 3")
    Path("fit.yaml").write_text(f"""
        trainer:
          max_epochs: 4
          accelerator: cpu
          callbacks:
            - class_path: memguard.lightning.MemGuard
              init_args: {init_args}
    """)
    cli = importlib.import_module(f"{PACKAGES[0]}.cli").LightningCLI
    for config in ("fit.yaml", "lightning_logs/version_0/config.yaml"):  # the one that it saved
        trainer = cli(WithData, args=["fit", "--config", config]).trainer
        (guard,) = [each for each in trainer.callbacks if isinstance(each, MemGuard)]
        assert (guard.config.patience, guard.config.fixes) == (3, frozenset())
        assert the_finding(guard).holder == "model.kept"
