"""The simulated card, with a stand-in for the driver that also counts what lies beside torch."""

import os

import pytest

import memguard
from memguard.records.units import GIB, MIB
from tests import nvml_driver
from tests.findings import the_finding

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::memguard.MemGuardWarning")]


@pytest.fixture
def beside(card, monkeypatch):
    """Bytes outside torch's allocator, and of a neighbour, on a card of 4 GiB."""
    card.resize(4 * GIB)
    sizes = {"outside": 300 * MIB, "neighbour": GIB}

    def processes():
        return {os.getpid(): torch.cuda.memory_reserved() + sizes["outside"], 1: sizes["neighbour"]}

    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    nvml_driver.install(monkeypatch, nvml_driver.card_of(4 * GIB, processes, uuid))
    yield sizes
    nvml_driver.forget()


def train(sizes, who, epochs, **options):
    model = torch.nn.Linear(8, 8).cuda()
    with memguard.watch(model, log_dir=None, **options) as guard:
        for _ in guard.epochs(range(epochs)):
            for _ in range(4):
                torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
                sizes[who] += 8 * MIB
                guard.step()
    return guard


def test_growth_outside_the_allocator_is_a_finding(beside):
    finding = the_finding(train(beside, "outside", 8))
    assert (finding.kind, finding.device, finding.holder) == ("native-growth", "cuda:0", None)
    assert finding.growth_bytes == 32 * MIB
    assert "outside the framework's allocator" in finding.evidence
    assert finding.forecast.limit.total == 4 * GIB


def test_a_growing_neighbour_is_no_leak_of_this_process(beside):
    report = train(beside, "neighbour", 8).report
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.parametrize("who", ["outside", "neighbour"])
def test_the_stop_comes_before_the_card_is_full_whoever_fills_it(beside, who):
    guard = train(beside, who, 200, on_limit="stop", save=lambda: None)
    assert guard.report.outcome == "stopped"
    assert 3 * GIB < sum(beside.values()) < 4 * GIB - 256 * MIB


def test_the_report_accounts_for_the_whole_card(beside):
    report = train(beside, "neighbour", 2).report
    parts, (neighbour,) = report.breakdown["cuda:0"], report.neighbours
    assert parts.outside_allocator == 300 * MIB
    assert parts.total == torch.cuda.memory_reserved() + 300 * MIB
    assert parts.allocator_cache <= torch.cuda.memory_reserved()
    assert (neighbour.pid, neighbour.bytes, neighbour.device) == (1, beside["neighbour"], "cuda:0")
    for shown in (str(report), report.to_html()):
        assert "outside the allocator" in shown
        assert "process 1 (cuda:0)" in shown
