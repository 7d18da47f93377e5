"""Fixes inside real fits: what they free, what they keep, and when they decline."""

import collections
import gc

import pytest

from memguard.records.units import MIB
from tests.findings import the_finding
from tests.lightning.tiny import (
    Cycles,
    Gathers,
    KeepsBatches,
    KeepsTrainingOutputs,
    KeepsValidationOutputs,
    Model,
    Rebinds,
    Sums,
    Tracks,
    digest,
    fit,
    loader,
    mebibytes,
    torch,
    weights,
    wide_batches_from_a_worker,
)

MemGuard = pytest.importorskip("memguard.lightning").MemGuard


def fixed(model_class, epochs=12, *, batches=4, **options):
    """The finding and the model, after checking that the weights are those of a bare run."""
    bare = model_class()
    fit(bare, max_epochs=epochs, data=loader(batches))
    gc.collect()  # or its Trainer would be freed during the next fit, and hide a rise
    guard, model = MemGuard(**options), model_class()
    fit(model, guard, max_epochs=epochs, data=loader(batches))
    assert digest(model.parameters()) == digest(bare.parameters())
    (finding,) = guard.report.findings or guard.report.notes
    return finding, model, bare


def only_fix(finding):
    (fix,) = finding.fixes
    return fix


@pytest.mark.recent_torch
def test_spill_keeps_every_value_and_keeps_holding():
    finding, model, bare = fixed(KeepsTrainingOutputs, fix="safe")
    fix = only_fix(finding)
    assert (finding.status, fix.name) == ("fixed", "spill")
    assert fix.freed_bytes == pytest.approx(48 * MIB, rel=0.05)
    assert fix.bytes_before - fix.bytes_after > 3.6 * MIB
    assert finding.growth_bytes == pytest.approx(4 * MIB, rel=0.01)
    assert "clear the list" in finding.help
    assert digest(model.kept) == digest(bare.kept)


@pytest.mark.recent_torch
def test_a_spill_that_cannot_write_says_so_and_loses_nothing():
    finding, model, bare = fixed(KeepsTrainingOutputs, fix="safe", spill_dir="/dev/null/spill")
    assert (finding.status, only_fix(finding).applied) == ("confirmed", False)
    assert "could not write" in only_fix(finding).note
    assert digest(model.kept) == digest(bare.kept)


def test_only_the_fixes_that_are_listed_run():
    assert fixed(KeepsTrainingOutputs, fix=["collect", "detach"])[0].fixes == ()


@pytest.mark.recent_torch
def test_safe_detaches_a_graph_that_backward_has_used_up():
    finding, model, bare = fixed(Sums, epochs=9, batches=100, fix="safe")
    assert (finding.status, only_fix(finding).name) == ("fixed", "detach")
    assert model.total.item() == bare.total.item()
    assert repr(model.total) == repr(bare.total)


@pytest.mark.recent_torch
def test_safe_detaches_running_statistics_that_never_feed_the_loss():
    class Chains(Model):
        norm = Tracks

        def validation_step(self, batch, batch_idx):
            pass

    finding, model, bare = fixed(Chains, fix="safe")
    assert (finding.status, only_fix(finding).name) == ("fixed", "detach")
    assert weights(model) == weights(bare)


class UsesItsGraphLater(Model):
    """Gathers a penalty for ten epochs, then trains on it."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(()))
        self.penalty = 0.0

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.current_epoch < 10:
            self.penalty = self.penalty + (self.shift * mebibytes(0.5)).mean()
        elif batch_idx == 0:
            loss = loss + self.penalty
        return loss


def test_safe_leaves_a_graph_that_a_later_backward_uses():
    finding, model, _ = fixed(UsesItsGraphLater, epochs=11, fix="safe")
    assert not only_fix(finding).applied
    assert "a later backward could use" in only_fix(finding).note
    assert model.shift != 0


def test_aggressive_detaches_it_and_so_changes_that_training():
    model = UsesItsGraphLater()
    fit(model, MemGuard(fix="aggressive"), max_epochs=11)
    assert model.shift == 0


@pytest.mark.parametrize("container", [list, collections.deque, dict, collections.OrderedDict])
def test_drop_keeps_the_newest_entries_of_a_named_holder(container):
    class Keeps(Model):
        def __init__(self):
            super().__init__()
            self.kept = container()

        def during_training(self, loss):
            entry = mebibytes(0.5) * self.global_step
            if isinstance(self.kept, dict):
                self.kept.update({self.global_step: entry})
            else:
                self.kept.append(entry)

    finding, model, _ = fixed(Keeps, drop="*kept")
    entries = model.kept.values() if isinstance(model.kept, dict) else model.kept
    assert (finding.status, only_fix(finding).name) == ("fixed", "drop")
    assert [entry[0].item() for entry in entries] == [44, 45, 46, 47]


def test_drop_is_credited_with_the_shared_memory_that_it_frees():
    guard = MemGuard(drop="model.kept")
    fit(KeepsBatches(), guard, data=wide_batches_from_a_worker(), max_epochs=10)
    finding = the_finding(guard)
    assert finding.status == "fixed"
    assert only_fix(finding).freed_bytes == pytest.approx(36 * MIB, rel=0.15)


def test_drop_shortens_a_metrics_state():
    finding, model, _ = fixed(Gathers, drop="model.scores")
    assert finding.status == "fixed"
    assert model.scores.compute().nbytes == 2 * MIB


def test_aggressive_drops_no_entry_of_a_holder_that_was_not_named():
    _, model, bare = fixed(KeepsValidationOutputs, fix="aggressive", drop="model.other")
    assert digest(model.kept) == digest(bare.kept)


@pytest.mark.parametrize(("level", "emptied"), [("safe", False), ("aggressive", True)])
def test_a_stale_state_dict_in_a_callers_local(level, emptied):
    guard, model = MemGuard(fix=level), Rebinds()
    state = model.state_dict()
    torch.save(state, "initial.pt")
    fit(model, guard, max_epochs=3)
    assert (the_finding(guard).kind, the_finding(guard).holder) == ("checkpoint-retained", "state")
    assert (len(state) == 0) == emptied


def test_collect_frees_garbage_that_python_would_leave():
    guard = MemGuard(fix="safe")
    gc.collect()
    gc.disable()
    try:
        fit(Cycles(), guard, max_epochs=6)
    finally:
        gc.enable()
    (finding,) = guard.report.notes  # it never gets large enough to warn of
    assert (finding.kind, only_fix(finding).name) == ("cycle-garbage", "collect")
    assert only_fix(finding).freed_bytes >= 80 * MIB
