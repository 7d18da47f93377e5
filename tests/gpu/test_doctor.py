import pytest

from tests.doctored import doctor

pytestmark = pytest.mark.gpu


def test_the_card_passes(card, monkeypatch, capsys):
    start_up = "from tests.gpu.cuda import provide_cuda; provide_cuda()"
    status, printed = doctor(monkeypatch, capsys, "torch", start_up)
    assert status == 0, printed
    assert "ok      torch on cuda:0" in printed


def test_each_card_is_held_against_the_driver_and_one_whose_counter_lies_fails(
    card, monkeypatch, capsys
):
    if not card.simulated:
        pytest.skip("the lie is in the simulated allocator")
    start_up = """
        import os, sys
        from tests import nvml_driver, simulated_cuda

        simulated_cuda.install(cards=3)
        import torch

        def lying(device, truth=torch._C._cuda_memoryStats):
            stats = truth(device)
            stats["allocated_bytes"]["all"]["current"] //= 2 if device == 1 else 1
            return stats

        class Driver(nvml_driver.Driver):
            def nvmlDeviceGetComputeRunningProcesses(self, uuid):
                size = torch.cuda.memory_reserved(device := int(uuid[-1]))
                self.processes = lambda: {os.getpid(): 2**28 + size * (2 if device == 2 else 1)}
                return super().nvmlDeviceGetComputeRunningProcesses(uuid)

        torch._C._cuda_memoryStats = lying
        sys.modules["pynvml"] = Driver({f"GPU-simulated-{n}": (2**36, 2**35) for n in range(3)})
    """
    status, printed = doctor(monkeypatch, capsys, "torch", start_up)
    assert status == 1
    assert "ok      torch on cuda:0" in printed
    assert "cuda:0 (Simulated): 256.0 MiB of this process are outside the allocator" in printed
    assert "cuda:1 (Simulated): 128.0 MiB was planted, and bytes in use rose by 64.0" in printed
    assert "cuda:2 (Simulated): 128.0 MiB was planted, and the driver's count" in printed
