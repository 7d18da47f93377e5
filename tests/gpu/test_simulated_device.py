"""The simulated device keeps the rules of a real one. On a real one, these check the rules."""

import copy

import psutil
import pytest

from memguard.measure.counters.process import anonymous_rss
from memguard.records.units import GIB, MIB
from tests import simulated_cuda
from tests.programs import result_of, write_program

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
only_simulated = pytest.mark.skipif(
    not simulated_cuda.is_installed(), reason="needs the simulated device"
)


def on_device(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def statistic(name):
    return torch.cuda.memory_stats()[name]


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (2 * MIB, 2 * MIB, 20 * MIB), (11 * MIB + 1, 12 * MIB, 12 * MIB)],
)
def test_blocks_and_segments_are_rounded_up(requested, allocated, reserved):
    _kept = on_device(requested)
    assert torch.cuda.memory_allocated() == allocated
    assert torch.cuda.memory_reserved() == reserved


def test_it_runs_out_at_its_capacity(card):
    card.resize(2 * GIB)
    _kept = [on_device(GIB), on_device(GIB)]
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"Tried to allocate 2\.00 MiB"):
        on_device(1)
    assert statistic("num_ooms") == 1


def test_the_cache_is_flushed_before_it_fails(card):
    card.resize(GIB)
    on_device(600 * MIB)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 600 * MIB)
    on_device(800 * MIB)
    assert torch.cuda.max_memory_reserved() == 800 * MIB
    assert (statistic("num_alloc_retries"), statistic("num_ooms")) == (1, 0)


def test_a_split_segment_is_not_given_back_until_its_blocks_merge(card):
    card.resize(GIB)
    on_device(600 * MIB)
    first, middle, last = (on_device(200 * MIB) for _ in range(3))
    del first, last
    assert statistic("inactive_split_bytes.all.current") == 400 * MIB
    with pytest.raises(torch.cuda.OutOfMemoryError):
        on_device(500 * MIB)
    del middle
    assert statistic("inactive_split_bytes.all.current") == 0
    assert statistic("inactive_split_bytes.all.peak") == 400 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_the_memory_fraction_is_enforced(card):
    total = card.total_memory
    card.allow(GIB)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(GIB / total)
    assert card.total_memory == total
    on_device(600 * MIB)
    _kept = on_device(GIB)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="allowed"):
        on_device(1)


def test_a_reset_undoes_what_a_test_did(card):
    total = card.total_memory
    card.resize(2 * GIB)
    card.allow(GIB)
    on_device(GIB)
    card.reset()
    assert card.total_memory == total
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) == (0, 0)


def test_a_training_step_gives_what_it_gives_on_the_host():
    on_host = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    on_card = copy.deepcopy(on_host).cuda()
    inputs = torch.linspace(0, 1, 32).square().view(8, 4)
    for model, batch in [(on_host, inputs), (on_card, inputs.cuda())]:
        torch.nn.functional.mse_loss(model(batch), batch[:, :2]).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert on_card[0].weight.grad.is_cuda
    torch.testing.assert_close(
        on_card.state_dict(), on_host.state_dict(), check_device=False, atol=1e-3, rtol=1e-3
    )


def test_a_tensor_stays_on_the_card_when_it_is_copied_or_loaded():
    original = torch.arange(4, device="cuda")
    torch.save(original, "tensor.pt")
    torch.testing.assert_close(torch.load("tensor.pt"), original)
    torch.testing.assert_close(copy.deepcopy(original), original)


def test_the_card_has_a_random_state_of_its_own():
    def draw():
        return torch.nn.functional.dropout(torch.rand(64, device="cuda")).tolist()

    host_state, card_states = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    first = draw()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert draw() != first
    torch.cuda.set_rng_state_all(card_states)
    assert draw() == first


@only_simulated
def test_a_resized_card_reports_its_size(card):
    card.resize(24 * GIB)
    _kept = on_device(16 * GIB)
    assert card.total_memory == 24 * GIB
    assert torch.cuda.mem_get_info() == (8 * GIB, 24 * GIB)


@only_simulated
def test_device_memory_does_not_count_as_host_memory():
    before = anonymous_rss(psutil.Process())
    _kept = [torch.ones(MIB, device="cuda") for _ in range(16)]
    assert anonymous_rss(psutil.Process()) - before < 16 * MIB


@only_simulated
def test_each_card_has_its_own_memory():
    program = """
        from tests import simulated_cuda
        simulated_cuda.install(cards=2)
        import json, torch
        kept = torch.ones(128, device="cuda:1") + 1
        print(json.dumps([torch.cuda.memory_allocated(device) for device in range(2)]))
    """
    assert result_of(write_program(program)) == [0, 512]
