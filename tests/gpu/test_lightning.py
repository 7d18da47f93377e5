"""Lightning fits on a CUDA device."""

import re

import pytest

from memguard.records.units import MIB
from tests.findings import the_finding, what
from tests.lightning.tiny import L, Model, RebindingNorm, fit, loader, torch
from tests.programs import result_of, write_program

MemGuard = pytest.importorskip("memguard.lightning").MemGuard

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
ON_GPU = {"accelerator": "gpu", "devices": 1}


def on_device(mebibytes):
    return torch.ones(mebibytes * 2**18, device="cuda")


def test_a_device_leak_is_named_and_forecast():
    class Leaks(Model):
        def during_validation(self):
            self.kept.append(on_device(4))

    guard = MemGuard()
    fit(Leaks(), guard, **ON_GPU)
    finding = the_finding(guard)
    assert what(finding) == ("validation-leak", "model.kept", "validation")
    assert (finding.device, finding.forecast.limit.source) == ("cuda:0", "device")
    assert finding.growth_bytes == pytest.approx(8 * MIB, rel=0.01)
    assert guard.report.breakdown["cuda:0"].parameters > 0


def test_a_kept_state_dict_owns_one_block_for_each_of_52_batch_norms():
    class Deep(Model):
        def norm(self):
            return torch.nn.Sequential(*(RebindingNorm(32) for _ in range(52)))

    class Saver(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.state = module.state_dict()
            torch.save(self.state, "weights.pt")

    guard = MemGuard()
    fit(Deep(), guard, Saver(), max_epochs=3, **ON_GPU)
    finding = the_finding(guard)
    assert (finding.holder, finding.device) == ("Saver.state", "cuda:0")
    assert finding.retained_bytes == 26_624


def test_a_last_batch_spike_is_found_and_the_users_peak_is_left_alone():
    class Spikes(Model):
        def training_step(self, batch, batch_idx):
            on_device(1 if len(batch[0]) == 16 else 1024)
            return super().training_step(batch, batch_idx)

    guard = MemGuard()
    fit(Spikes(), guard, data=loader(extra_rows=3), max_epochs=4, **ON_GPU)
    assert (the_finding(guard).kind, the_finding(guard).device) == ("batch-spike", "cuda:0")
    assert torch.cuda.max_memory_allocated() >= 1024 * MIB


def test_running_out_of_device_memory(capsys):
    class Greedy(Model):
        def during_validation(self):
            self.kept.append(on_device(2**20 if self.current_epoch else 16))

    with pytest.raises(torch.cuda.OutOfMemoryError):
        fit(Greedy(), MemGuard(), **ON_GPU)
    said = capsys.readouterr().err
    assert re.search(r"memguard: out of memory .*\n  where .*during validation", said)
    assert "model.kept" in said
    assert "cuda:0" in said


def test_watching_a_cpu_loop_does_not_initialise_cuda():
    program = """
        from tests.gpu.cuda import provide_cuda
        provide_cuda()
        import json, memguard, torch
        with memguard.watch(torch.nn.Linear(2, 2), fix="aggressive") as guard:
            list(guard.epochs(range(3)))
        print(json.dumps([torch.cuda.is_initialized(), torch.cuda.is_available()]))
    """
    assert result_of(write_program(program)) == [False, True]
