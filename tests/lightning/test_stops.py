"""Stops that must cut a validation short, or cannot save."""

from pathlib import Path

import pytest

from memguard import MemGuardWarning
from memguard.records.units import MIB
from tests.lightning.tiny import L, Model, fit, loader, make_trainer
from tests.limits import limit_above_now, untouched_by_malloc

MemGuard = pytest.importorskip("memguard.lightning").MemGuard

pytestmark = pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")


def test_a_validation_that_would_not_fit_is_cut_short_and_displaces_no_checkpoint():
    class Leaks(Model):
        def during_validation(self):
            if self.current_epoch == 1:
                self.kept.append(untouched_by_malloc(8 * MIB))

    best, model = L.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=-1), Leaks()
    guard = MemGuard(on_limit="stop", memory_limit=limit_above_now(300 * MIB))
    make_trainer(guard, best, enable_checkpointing=True).fit(model, loader(), loader(100))
    assert 20 < len(model.kept) < 300 / 8
    assert guard.report.outcome == "stopped"
    assert "cut short" in str(guard.report)
    saved = sorted(path.name for path in Path(best.dirpath).iterdir())
    assert saved == ["epoch=0-step=4.ckpt", "memguard-epoch1-step8.ckpt"]


def test_a_failed_save_does_not_say_that_training_goes_on():
    class Unsavable(Model):
        def during_training(self, loss):
            self.kept.append(untouched_by_malloc(8 * MIB))

        def on_save_checkpoint(self, checkpoint):
            raise OSError("disk full")

    guard = MemGuard(on_limit="stop", memory_limit=limit_above_now(200 * MIB))
    with pytest.warns(MemGuardWarning, match="disk full.*the run stops unsaved"):
        fit(Unsavable(), guard, max_epochs=20)
    assert guard.report.outcome == "stopped"
    assert "saving the checkpoint failed" in str(guard.report)
