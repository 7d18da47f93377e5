"""The cause of a death, and the help, from plain records."""

from dataclasses import replace

import pytest

from memguard.analysis.death.advice import death_of
from memguard.analysis.death.rows import Past, Rows
from memguard.records import Breakdown, Limit, Memory, Worker
from memguard.records.observations import Card, Census, Gauge, Holding, Reading
from memguard.records.scene import (
    Activity,
    BatchHistory,
    Failure,
    Scene,
    Shortage,
    Statement,
    Training,
)
from memguard.records.units import GIB, MIB

CARD, TOTAL = "cuda:0", 24 * GIB
SAME = BatchHistory("ids", (16, 512), (16, 512), 40)


def holder(name, gibibytes, **facts):
    return Holding((name,), round(gibibytes * GIB), CARD, **facts)


def activations(gibibytes):
    return holder("x", gibibytes, graph_size=round(gibibytes * GIB))


def die(*holdings, weights=1, asked=1, past=None, card=None, **scene):
    """In the forward pass of a model that Adam trains, and that has all its state."""
    size, card = weights * GIB, card or Card()
    parts = Breakdown(parameters=size, gradients=size, optimizer_state=2 * size)
    parts = replace(parts, **scene.pop("parts", {}))
    in_use = parts.total + sum(each.size for each in holdings)
    used = in_use + card.split + sum(size for _, size in card.others)
    gauge = Gauge(CARD, CARD, Limit("device", TOTAL, used))
    memory = {CARD: Memory(in_use, in_use)}
    reading = Reading(0, memory, gauges=(gauge,), slack={CARD: card.split}, cards={CARD: card})
    census = Census({each.route: each for each in holdings}, breakdown={CARD: parts})
    facts = {"activity": Activity.FORWARD, "in_step": frozenset("x"), "inputs": ((16, 512),)}
    scene = Scene(census=census, training=Training("Adam", size, 2 * size), **facts | scene)
    return death_of(Rows(Failure(Shortage.DEVICE, 0, asked * GIB), scene, reading, past or Past()))


def test_state_that_does_not_fit_is_never_put_down_to_the_batch():
    death = die(weights=8, parts={"optimizer_state": 7 * GIB}, activity=Activity.UPDATE)
    assert death.cause == "model"
    assert "they need 32.0 GiB" in death.help[0]
    assert not any("lower the batch" in line for line in death.help)


def test_a_first_step_is_told_a_batch_that_allows_for_the_layers_to_come():
    early, late = (die(activations(19.5), progress=share) for share in (0.2, 0.9))
    assert (early.cause, late.cause) == ("step", "step")
    assert "from 16 to 2" in early.help[0]
    assert "from 16 to 8" in late.help[0]


def test_a_long_batch_is_told_from_a_dataset_that_was_there_all_along():
    past = Past(steps=40, batches=[SAME._replace(latest=(16, 4096))])
    death = die(activations(5), holder("data", 14.5), past=past, inputs=((16, 4096),))
    assert (death.cause, death.batch) == (
        "batch",
        "ids [16, 4096]; the largest of 40 before was [16, 512]",
    )


@pytest.mark.parametrize(("length", "cause"), [(4096, "batch"), (520, "step")])
@pytest.mark.parametrize("steps", [0, 1])  # none is counted outside a fit
def test_one_earlier_batch_is_enough_to_show_a_far_longer_one(steps, length, cause):
    past = Past(steps=steps, batches=[BatchHistory("ids", (16, length), (16, 512), 1)])
    assert die(activations(19.5), past=past, inputs=((16, length),)).cause == cause


def test_a_long_batch_is_found_although_the_loader_is_one_ahead():
    drawn = [BatchHistory("ids", (16, 100), (16, 4096), 41), SAME._replace(latest=(16, 4096))]
    death = die(activations(19.5), past=Past(steps=40, batches=drawn), inputs=((16, 4096),))
    assert (death.cause, death.batch[:14]) == ("batch", "ids [16, 4096]")


def test_a_leak_is_not_put_down_to_the_slightly_longer_batch_that_ends_it():
    past = Past(steps=40, gained={CARD: 14 * GIB}, batches=[SAME._replace(latest=(16, 520))])
    death = die(activations(5), holder("outputs", 14.5, entries=99), past=past, inputs=((16, 520),))
    assert (death.cause, death.headline) == ("kept", "outputs holds 14.5 GiB")


def test_a_loaded_checkpoint_is_to_be_deleted():
    death = die(activations(2), holder("checkpoint", 6, weights=True), weights=4)
    assert death.cause == "copy"
    assert death.help[0].startswith("del checkpoint ")


@pytest.mark.parametrize(("binds", "cause"), [("table", "copy"), ("rows", "kept")])
def test_a_stack_is_a_copy_and_a_longer_tensor_is_growth(binds, cause):
    statement = Statement(reads=frozenset({"rows"}), binds=frozenset({binds}))
    death = die(holder("rows", 11), asked=12, activity=Activity.OTHER, statement=statement)
    assert death.cause == cause


def test_another_process_on_the_card_is_named():
    death = die(activations(1.5), card=Card(others=((77, 18 * GIB),)))
    assert (death.cause, death.help[0]) == ("others", "process 77 holds 18.0 GiB")


def test_fragmentation_is_said_with_the_setting_that_is_not_on():
    card = Card(idle=6 * GIB, split=6 * GIB, setting="CONF=expandable")
    death = die(activations(13.5), card=card, past=Past(steps=40, batches=[SAME]))
    assert "fragmented" in death.headline
    assert death.help[0].endswith("set CONF=expandable")


def test_what_piled_up_comes_before_the_fragmentation_beside_it():
    card = Card(idle=4 * GIB, split=4 * GIB, setting="CONF=expandable")
    past = Past(steps=40, gained={CARD: 14 * GIB}, batches=[SAME])
    death = die(activations(1.5), holder("outputs", 14, entries=99), card=card, past=past)
    assert death.headline == "outputs holds 14.0 GiB, and the cache is fragmented"
    assert ["CONF" in line for line in death.help[:2]] == [False, True]


def test_a_small_step_in_a_shattered_cache_is_not_told_to_shrink():
    card = Card(idle=19 * GIB, split=19 * GIB, setting="CONF=expandable")
    (advice,) = die(activations(0.5), card=card).help
    assert advice.endswith("set CONF=expandable")


@pytest.mark.parametrize("source", ["rlimit", "cgroup"])
def test_mapping_a_checkpoint_is_advised_only_where_the_limit_leaves_it_out(source):
    gauge = Gauge(source, "cpu", Limit(source, 8 * GIB, 8 * GIB - MIB))
    reading = Reading(0, {"cpu": Memory(8 * GIB, 8 * GIB)}, gauges=(gauge,))
    read = Holding(("memo",), 3 * GIB, "cpu")
    census = Census({read.route: read}, breakdown={"cpu": Breakdown(parameters=4 * GIB)})
    scene = Scene(census=census, activity=Activity.LOADING)
    death = death_of(Rows(Failure(Shortage.HOST, requested=16 * MIB), scene, reading, Past()))
    assert ("mmap" in death.help[0]) == (source == "cgroup")
    assert "assign=True" in death.help[1]


@pytest.mark.parametrize(("free", "is_said"), [(600 * MIB, True), (40 * MIB, False)])
def test_a_fragmented_heap_is_said_once_it_is_much_of_the_limit(free, is_said):
    used = GIB - 4 * MIB
    gauge = Gauge("rlimit", "cpu", Limit("rlimit", GIB, used))
    reading = Reading(0, {"cpu": Memory(used - free, used)}, gauges=(gauge,), slack={"cpu": free})
    death = death_of(Rows(Failure(Shortage.HOST, 8 * MIB), Scene(), reading, Past()))
    assert ("the heap is fragmented" in death.headline) == is_said
    assert ("MALLOC_MMAP_THRESHOLD_" in death.help[0]) == is_said
    assert sum(part.bytes for part in death.holds) == used


def test_room_that_the_process_never_had_is_not_taken_for_a_freed_result():
    """An unseen limit refused it."""
    gauge = Gauge("machine", "cpu", Limit("machine", 64 * GIB, GIB))
    reading = Reading(0, {"cpu": Memory(GIB, GIB, GIB)}, gauges=(gauge,))
    rows = Rows(Failure(Shortage.HOST, GIB), Scene(), reading, Past(reading=reading))
    assert "in the making" not in death_of(rows).headline


def test_a_statement_after_the_training_is_not_given_its_batch():
    scene = {"activity": Activity.OTHER, "in_step": frozenset(), "inputs": ()}
    death = die(holder("rows", 1), asked=30, past=Past(batches=[SAME]), **scene)
    assert (death.cause, death.batch) == ("step", "")
    assert "pieces" in death.help[0]


def test_what_it_held_adds_up_to_what_the_limit_counts():
    card = Card(split=GIB, others=((77, 2 * GIB),))
    death = die(activations(9), holder("data", 7.5), card=card)
    assert sum(part.bytes for part in death.holds) == death.limit.used


def test_workers_are_told_which_variable_each_keeps():
    gauge = Gauge("cgroup", "cpu", Limit("cgroup", 4 * GIB, 4 * GIB))
    reading = Reading(0, {"cpu": Memory(GIB, GIB)}, workers=3 * GIB, gauges=(gauge,))
    past = Past(workers=[Worker(7, 750 * MIB, "dataset.table", 700 * MIB)])
    death = death_of(Rows(Failure(Shortage.HOST), Scene(), reading, past))
    assert death.cause == "others"
    assert "dataset.table" in death.help[0]


def test_a_vague_error_with_much_room_left_is_not_blamed_on_the_neighbours():
    gauge = Gauge("machine", "cpu", Limit("machine", 24 * GIB, 4 * GIB))
    reading = Reading(0, {"cpu": Memory(GIB, GIB)}, gauges=(gauge,))
    assert death_of(Rows(Failure(Shortage.HOST), Scene(), reading, Past())).cause == "step"
