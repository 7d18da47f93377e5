"""The rows and limits of a card of 1,000 MiB, from an allocator's counters and the driver's."""

import os

import pytest

from memguard.measure.counters.cards import Cards
from memguard.records.observations import Card
from memguard.records.units import MIB
from memguard.runtimes.base import DeviceCounters
from tests import nvml_driver

OWN = os.getpid()


@pytest.fixture
def on_card(monkeypatch):
    """MiB by process id, which the test may change."""
    sizes = {}
    driver = nvml_driver.card_of(1000 * MIB, lambda: {p: n * MIB for p, n in sizes.items()})
    nvml_driver.install(monkeypatch, driver)
    yield sizes
    nvml_driver.forget()


def counters(in_use, reserved, peak, capacity=1000, split=0, private=0, **facts):
    in_use, reserved, peak, capacity, split, private = (
        size and size * MIB for size in (in_use, reserved, peak, capacity, split, private)
    )
    return DeviceCounters(in_use, reserved, peak, capacity, "aa", split, private, **facts)


def read(device, cards=None):
    return (cards or Cards()).read({"cuda:0": device})["cuda:0"]


def room(device, cards=None):
    return min(gauge.limit.headroom for gauge in read(device, cards)[1]) / MIB


def test_the_rows_add_up_to_what_the_driver_counts(on_card):
    on_card.update({7: 30, OWN: 560, 8: 200})
    card, _ = read(counters(100, 500, 400, split=50))
    assert card == Card(400 * MIB, 50 * MIB, 60 * MIB, ((8, 200 * MIB), (7, 30 * MIB)))


def test_the_cache_is_room_and_split_blocks_and_other_processes_are_not(on_card):
    on_card.update({OWN: 560, 8: 140})
    _, (own, card) = read(counters(100, 500, 400, capacity=900, split=50))
    assert (own.limit.headroom, card.limit.headroom) == (750 * MIB, 650 * MIB)
    assert own.below_peak == 300 * MIB


def test_under_the_hosts_ids_this_process_is_the_one_that_its_pool_fits_into(on_card):
    cards, device = Cards(), counters(100, 500, 400)
    on_card.update({OWN + 1: 560, 8: 200})
    assert read(device, cards)[0].outside == 60 * MIB
    on_card.update({OWN + 1: 570, 8: 501})
    card, _ = read(device, cards)
    assert (card.outside, card.others) == (70 * MIB, ((8, 501 * MIB),))


def test_nobody_is_blamed_if_this_process_cannot_be_told_from_another(on_card):
    on_card.update({OWN + 1: 400, OWN + 2: 400})
    device = counters(100, 300, 200)
    assert read(device)[0] == Card(idle=200 * MIB)
    assert room(device) == 400


def test_processes_are_listed_again_only_when_something_beside_the_pool_has_moved(on_card):
    cards, driver = Cards(), nvml_driver.nvml._nvml()
    for reserved, outside in ((100, 60), (200, 60), (300, 60), (300, 80)):
        on_card[OWN] = reserved + outside
        assert read(counters(50, reserved, 50), cards)[0].outside == outside * MIB
    assert driver.listings == 2


def test_one_frameworks_pool_is_not_outside_the_others(on_card):
    on_card[OWN] = 560
    both = Cards().read({"cuda:0": counters(50, 200, 50), "gpu:0": counters(50, 300, 50)})
    assert [card.outside for card, _ in both.values()] == [60 * MIB] * 2


def test_a_neighbour_is_no_danger_on_a_card_that_holds_only_a_context(on_card):
    on_card.update({OWN: 60, 8: 930})
    assert room(counters(0, 0, 0)) == 1000
    assert read(counters(0, 0, 0))[0].outside == 60 * MIB


def test_the_pool_of_a_cuda_graph_is_no_room_and_its_capture_no_need(on_card):
    on_card[OWN] = 800
    device = counters(100, 800, 700, private=600)
    assert room(device) == 300
    assert read(device)[1][0].below_peak == 0


def test_a_pool_that_grows_gets_only_what_the_neighbours_leave(on_card):
    on_card.update({OWN: 260, 8: 600})
    assert room(counters(100, 200, 150, capacity=750, split=None)) == 240


def test_a_pool_of_unknown_size_is_read_from_the_drivers_count(on_card):
    cards = Cards()
    on_card.update({OWN: 60 + 128, 8: 400})
    assert room(counters(100, None, 128, capacity=900, split=None), cards) == 440
    on_card[OWN] = 60 + 384
    assert room(counters(150, None, 200, capacity=900, split=None), cards) == 390


def test_a_pool_that_was_taken_whole_keeps_its_room(on_card):
    on_card.update({OWN: 960, 8: 40})
    device = counters(100, None, 150, capacity=900, split=None)
    assert room(device) == 800
    assert read(device)[0].outside == 60 * MIB
