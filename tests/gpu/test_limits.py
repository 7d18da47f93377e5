"""Runs on a small card that activations, and not the leak, mostly fill."""

import random
import warnings
from pathlib import Path

import pytest

from memguard import MemGuardWarning, watch
from memguard.records.units import GIB, MIB
from tests.findings import the_finding
from tests.lightning.tiny import L, Model, fit, loader, torch

MemGuard = pytest.importorskip("memguard.lightning").MemGuard

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")]
ON_GPU = {"accelerator": "gpu", "devices": 1}


@pytest.fixture(autouse=True)
def _six_gibibytes(card):
    card.resize(6 * GIB)


def on_device(size):
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


class Hungry(Model):
    """A step needs 4 GiB. It keeps ``per_step``, and each validation keeps 128 MiB or nothing."""

    def __init__(self, per_step=0, per_validation=128 * MIB):
        super().__init__()
        self.per_step, self.per_validation = per_step, per_validation

    def activations(self):
        return [on_device(256 * MIB) for _ in range(16)]

    def during_training(self, loss):
        self.activations()
        if self.per_step:
            self.kept.append(on_device(self.per_step))

    def during_validation(self):
        if self.per_validation:
            self.kept.append(on_device(self.per_validation / 2))


@pytest.mark.parametrize("leak", [(0, 128 * MIB), (12 * MIB, 0)], ids=["validation", "each step"])
def test_the_stop_counts_the_activations(leak):
    guard, model = MemGuard(on_limit="stop"), Hungry(*leak)
    fit(model, guard, max_epochs=100, **ON_GPU)
    assert guard.report.outcome == "stopped"
    assert list(Path().glob("*.ckpt"))
    assert sum(tensor.nbytes for tensor in model.kept) > GIB


@pytest.mark.parametrize("old_record", [0, 5 * GIB])
@pytest.mark.parametrize("size", [4300 * MIB, 4900 * MIB])
def test_the_stop_allows_for_segments_that_the_leak_splits(card, size, old_record):
    on_device(old_record)
    torch.cuda.empty_cache()
    card.resize(size)
    kept = []
    with watch({}, on_limit="stop", save=lambda: None, log_dir=None) as guard:
        for _ in guard.epochs(range(400)):
            len([on_device(1000 * MIB) for _ in range(3)])
            kept.append(on_device(12 * MIB))
            guard.step()
    assert guard.report.outcome == "stopped"
    assert len(kept) * 12 > size / MIB - 4100


def test_the_forecast_counts_the_activations():
    guard = MemGuard()
    fit(Hungry(), guard, max_epochs=9, **ON_GPU)
    assert 13 <= the_finding(guard).forecast.epoch <= 17


def test_a_memory_fraction_is_the_limit(card):
    card.allow(GIB)
    guard, model = MemGuard(on_limit="stop"), Hungry(per_step=20 * MIB, per_validation=0)
    model.activations = list
    fit(model, guard, max_epochs=100, **ON_GPU)
    assert guard.report.outcome == "stopped"
    assert the_finding(guard).forecast.limit.total == pytest.approx(GIB, abs=1)


def test_a_save_that_clones_on_the_device_gets_its_room():
    class Large(Hungry):
        activations = list

        def __init__(self):
            super().__init__(per_step=40 * MIB, per_validation=0)
            self.register_buffer("table", on_device(GIB))

    class Discards(L.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saved.append(checkpoint["state_dict"]["table"].device.type)

    model, saved = Large(), []
    model.cpu = lambda: model
    plugins = [L.plugins.io.AsyncCheckpointIO(Discards())]
    fit(model, MemGuard(on_limit="stop"), max_epochs=100, plugins=plugins, **ON_GPU)
    assert saved == ["cuda"]


@pytest.mark.parametrize(
    ("leak", "need", "cause"),
    [(128 * MIB, 0, "kept"), (0, 7 * GIB, "batch")],
)
def test_a_death_is_explained(leak, need, cause):
    class Dies(Hungry):
        def activations(self):
            return [*super().activations(), on_device(need * (self.global_step == 9))]

    guard = MemGuard()
    with pytest.raises(torch.OutOfMemoryError):
        fit(Dies(0, leak), guard, max_epochs=100, **ON_GPU)
    assert (guard.report.death.cause, guard.report.death.device) == (cause, "cuda:0")


def assert_left_alone(model, **options):
    guard = MemGuard(on_limit="stop")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", MemGuardWarning)
        fit(model, guard, **options, **ON_GPU)
    assert (guard.report.findings, guard.report.outcome) == ([], "finished")
    assert "cuda:0" in guard.report.breakdown
    assert not [each for each in heard if each.category is MemGuardWarning]


@pytest.mark.parametrize("seed", range(3))
def test_batches_of_variable_length_are_left_alone(seed):
    draw = random.Random(seed)

    class Variable(Hungry):
        def activations(self):
            length = min(1.0, max(draw.lognormvariate(-1.8, 0.5) for _ in range(8)))
            return [on_device(100 * MIB * length * n) for n in (1, 1, 4, 2 * length) * 6]

    assert_left_alone(Variable(0, 0), data=loader(60), max_epochs=3)


def test_progressive_resizing_is_left_alone():
    class Resizes(Hungry):
        def activations(self):
            return [on_device((1 + self.current_epoch) * 28 * MIB) for _ in range(16)]

    assert_left_alone(Resizes(0, 0), max_epochs=12)


def test_the_batch_that_steps_the_optimizer_is_no_spike(wait_for_poll):
    class Accumulates(Model):
        def on_before_optimizer_step(self, optimizer):
            _temporaries = on_device(256 * MIB)
            wait_for_poll()

    shorter_last = loader(7, extra_rows=5)
    assert_left_alone(Accumulates(), data=shorter_last, max_epochs=5, accumulate_grad_batches=4)


def test_a_field_on_the_device_is_to_be_moved_to_the_host():
    kept = []
    with watch(None, log_dir=None) as guard:
        for epoch in guard.epochs(range(7)):
            kept.append({"epoch": epoch, "logits": on_device(8 * MIB)})
    advice = "kept[*]['logits'] holds 99% of this, on cuda:0: store value.cpu() there"
    assert the_finding(guard).help == advice
