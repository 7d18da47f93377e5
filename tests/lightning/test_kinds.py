"""Each kind of leak in a real fit: its holder, phase, rate and line."""

import copy
import gc
import mmap

import pytest

from memguard.records.units import MIB
from tests.findings import line_of, the_finding, what
from tests.lightning.tiny import (
    Cycles,
    Gathers,
    KeepsBatches,
    KeepsTrainingOutputs,
    KeepsValidationOutputs,
    L,
    Model,
    Rebinds,
    Sums,
    Tracks,
    fit,
    loader,
    make_trainer,
    mebibytes,
    stream,
    torch,
    wide_batches_from_a_worker,
)

MemGuard = pytest.importorskip("memguard.lightning").MemGuard


def diagnose(model, *callbacks, **options):
    guard = MemGuard()
    fit(model, guard, *callbacks, **options)
    return the_finding(guard)


def test_validation_outputs():
    finding = diagnose(KeepsValidationOutputs())
    assert what(finding) == ("validation-leak", "model.kept", "validation")
    assert line_of(finding) == "self.kept.append(mebibytes(1))"
    assert (finding.growth_bytes, finding.growth_per) == (pytest.approx(2 * MIB, rel=0.01), "epoch")


def test_training_outputs_are_not_put_down_to_validation():
    assert what(diagnose(KeepsTrainingOutputs())) == ("holder-growth", "model.kept", "train")


def test_what_the_epochs_end_stores():
    class Summarises(Model):
        def on_train_epoch_end(self):
            self.kept.append(mebibytes(1))

    assert what(diagnose(Summarises())) == ("holder-growth", "model.kept", "epoch_end")


def test_a_metric_that_is_never_reset():
    finding = diagnose(Gathers())
    assert what(finding) == ("validation-leak", "model.scores.value", "validation")
    assert line_of(finding) == "self.scores.update(mebibytes(1))"
    assert "reset()" in finding.help


def test_a_hook_registered_at_every_step():
    class Hooks(Model):
        def during_training(self, loss):
            payload = mebibytes(0.25)
            self.net.register_forward_hook(lambda *_: payload.sum() and None)

    finding = diagnose(Hooks())
    assert what(finding) == ("holder-growth", "model.net._forward_hooks", "train")
    assert "register_forward_hook" in line_of(finding)


class Saver(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        self.state = module.state_dict()
        torch.save(self.state, "weights.pt")


def test_a_state_dict_kept_after_saving_is_charged_only_what_it_alone_owns():
    finding = diagnose(Rebinds(), Saver(), max_epochs=3)
    assert what(finding) == ("checkpoint-retained", "Saver.state", "checkpoint")
    assert line_of(finding) == "self.state = module.state_dict()"
    assert (finding.retained_bytes, finding.growth_bytes) == (8, 0)


def test_a_kept_state_dict_that_only_aliases_the_model_costs_nothing():
    guard = MemGuard()
    fit(Model(), guard, Saver())
    assert guard.report.findings == []


@pytest.mark.parametrize(("weights_only", "phase"), [(False, "checkpoint"), (True, "epoch_end")])
def test_copies_that_pile_up_with_each_save(weights_only, phase):
    """Lightning tells callbacks nothing of a weights-only save."""

    class Archives(Model):
        def norm(self):
            return torch.nn.Sequential(torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32))

        def on_save_checkpoint(self, checkpoint):
            self.kept.append(copy.deepcopy(checkpoint["state_dict"]))

    saver = L.callbacks.ModelCheckpoint(save_weights_only=weights_only)
    finding = diagnose(Archives(), saver, enable_checkpointing=True)
    assert what(finding) == ("checkpoint-retained", "model.kept", phase)
    assert finding.growth_bytes == pytest.approx(MIB, rel=0.1)


def test_a_closure_that_two_hooks_share():
    def keeper():
        copies = []

        def remember(trainer, module, checkpoint):
            copies.append(mebibytes(1))

        return L.callbacks.LambdaCallback(
            on_save_checkpoint=remember, on_fit_end=lambda *_: copies.clear()
        )

    finding = diagnose(Model(), keeper(), enable_checkpointing=True)
    assert finding.holder.endswith(".<closure>.copies")
    assert line_of(finding) == "copies.append(mebibytes(1))"


def test_a_buffer_that_grows():
    class Remembers(Model):
        def __init__(self):
            super().__init__()
            self.net[2].register_buffer("seen", torch.zeros(0))

        def during_training(self, loss):
            self.net[2].seen = torch.cat([self.net[2].seen, mebibytes(0.25)])

    finding = diagnose(Remembers())
    assert what(finding) == ("buffer-growth", "model.net[2].seen", "train")
    assert finding.growth_bytes == pytest.approx(MIB, rel=0.01)


def test_running_statistics_that_chain_the_graph():
    class Chains(Model):
        norm = Tracks

    finding = diagnose(Chains(), validate=False)
    assert what(finding) == ("buffer-growth", "model.net[2].spread", "train")
    assert line_of(finding).startswith("self.spread = 0.9")
    assert "no_grad" in finding.help


def test_a_sum_of_losses_whose_graphs_hold_no_tensor():
    finding = diagnose(Sums(), data=loader(100))
    assert what(finding) == ("graph-retained", "model.total", "train")
    assert line_of(finding) == "self.total += loss"


def test_graphs_kept_only_until_the_epoch_ends():
    class Diagnoses(Model):
        def during_training(self, loss):
            self.kept.append((loss * mebibytes(1)).sum())

        def on_train_epoch_end(self):
            self.kept.clear()

    finding = diagnose(Diagnoses(), data=loader(12))
    assert what(finding) == ("graph-retained", "model.kept", "train")
    assert finding.growth_bytes == 0


def test_garbage_that_waits_for_the_collector():
    assert diagnose(Cycles(), data=loader(8)).kind == "cycle-garbage"


def test_a_persistent_workers_cache():
    class Caches(torch.utils.data.Dataset):
        def __init__(self):
            self.cache = []

        def __len__(self):
            return 256  # many batches, since prefetching races with the reading at an epoch's start

        def __getitem__(self, index):
            # New pages: malloc would reuse the free ones that this large process forked with.
            self.cache.append(mmap.mmap(-1, MIB // 32, access=mmap.ACCESS_COPY))
            self.cache[-1].write(bytes(MIB // 32))
            return torch.ones(8) * index, torch.ones(1)

    data = torch.utils.data.DataLoader(Caches(), 16, num_workers=1, persistent_workers=True)
    finding = diagnose(Model(), data=data, max_epochs=10)
    assert what(finding) == ("worker-growth", "dataset.cache", "train")
    assert finding.growth_bytes == pytest.approx(8 * MIB, rel=0.2)


def test_batches_that_a_worker_sent_through_shared_memory():
    model = KeepsBatches()
    finding = diagnose(model, data=wide_batches_from_a_worker())
    assert model.kept[0].is_shared()
    assert what(finding) == ("holder-growth", "model.kept", "train")
    assert finding.growth_bytes == pytest.approx(4 * MIB, rel=0.01)


def test_an_odd_last_batch(wait_for_poll):
    class Spikes(Model):
        def training_step(self, batch, batch_idx):
            scratch = mebibytes(1 if len(batch[0]) == 16 else 80)
            wait_for_poll()
            del scratch
            return super().training_step(batch, batch_idx)

    finding = diagnose(Spikes(), data=loader(extra_rows=3), max_epochs=4)
    assert what(finding) == ("batch-spike", None, "train")
    assert "[3, 8]" in finding.evidence
    assert "[16, 8]" in finding.evidence


@pytest.mark.parametrize("endless", [True, False])
def test_a_run_with_only_max_steps(endless):
    """On data with a length it may be a cache, which only a second pass would show."""
    guard, data = MemGuard(), stream() if endless else loader(1000)
    fit(KeepsTrainingOutputs(), guard, data=data, max_epochs=-1, max_steps=200)
    (finding,) = guard.report.findings + guard.report.notes
    assert finding.status == ("confirmed" if endless else "suspected")
    assert what(finding) == ("holder-growth", "model.kept", "train")
    assert (finding.growth_bytes, finding.growth_per) == (pytest.approx(MIB, rel=0.05), "step")


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("step", [0, 7, 99])
def test_data_that_is_let_go_during_the_only_epoch_hides_no_leak(step, endless):
    class DropsItsRawData(KeepsTrainingOutputs):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == step:
                raw.clear()

    raw, guard = [mebibytes(300)], MemGuard()
    data = stream() if endless else loader(1000)
    fit(DropsItsRawData(), guard, data=data, max_epochs=-1, max_steps=150)
    (finding,) = guard.report.findings + guard.report.notes
    assert finding.status == ("confirmed" if endless else "suspected")
    assert what(finding) == ("holder-growth", "model.kept", "train")


@pytest.mark.parametrize("epochs", [1, 2])
def test_validation_in_the_middle_of_an_epoch(epochs):
    finding = diagnose(
        KeepsValidationOutputs(), data=loader(100), max_epochs=epochs, val_check_interval=10
    )
    assert what(finding) == ("validation-leak", "model.kept", "validation")


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_repeated_standalone_evaluation(entry):
    guard, model = MemGuard(), KeepsValidationOutputs()
    trainer = make_trainer(guard)
    for _ in range(8):
        getattr(trainer, entry)(model, loader(2))
    assert what(the_finding(guard)) == ("validation-leak", "model.kept", "validation")


def test_one_standalone_evaluation_over_a_stream():
    guard = MemGuard()
    make_trainer(guard).validate(KeepsValidationOutputs(), stream(200))
    (suspect,) = guard.report.notes  # gathering one pass's outputs is what an evaluation is for
    assert suspect.status == "suspected"
    assert what(suspect) == ("validation-leak", "model.kept", "validation")


class Heavy(Model):
    def norm(self):
        return torch.nn.Sequential(torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32))


@pytest.mark.parametrize("renew", [lambda guard: guard, lambda _: MemGuard(), copy.deepcopy])
def test_trainers_kept_from_earlier_fits(renew):
    guard, folds = MemGuard(), []
    for _ in range(7):
        guard = renew(guard)
        folds.append(fit(Heavy(), guard, max_epochs=1))
    finding = the_finding(guard)
    assert what(finding) == ("fit-leftover", "folds", "between_fits")
    assert line_of(finding).startswith("folds.append(")
    assert finding.growth_per == "fit"


@pytest.mark.slow
def test_earlier_fits_that_only_wait_for_the_collector():
    guard = MemGuard()
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            fit(Heavy(), guard, max_epochs=1)
    finally:
        gc.enable()
    (note,) = guard.report.notes
    assert (*what(note), note.status) == ("cycle-garbage", None, "between_fits", "bounded")
