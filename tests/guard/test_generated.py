"""Programs drawn at random, whose truth is known because they were put together from parts."""

import random
from collections import defaultdict

import pytest

from memguard.records.observations import Release, Restraint, Usage
from memguard.records.units import MIB
from tests.guard.simulated import Run
from tests.simulated import OUTPUTS

LEAK, BULK = 256 * MIB, 48 * MIB
ROUTINE = ("model", ".routine")
SHAPES = [(1, 600), (2, 300), (4, 100), (10, 40), (30, 10), (100, 3)]  # epochs, steps in each


def nothing(run, place, steps):
    pass


def library_warms_up(run, place, steps):
    run.native += BULK // 4 * (place == "train" and run.step < 4)


def ring_buffer(run, place, steps):
    held = run.holdings.get(ROUTINE)
    if place == "train" and (held is None or held.entries < 48):
        run.add(MIB, ROUTINE, capacity=48, type_name="deque")


def cleared_each_epoch(run, place, steps):
    if place == "train":
        run.add(BULK // steps, ROUTINE)
    elif place == "end":
        del run.holdings[ROUTINE]


def queue_drains(run, place, steps):
    if place == "train":
        run.add(-LEAK // 600 if run.step else LEAK, ROUTINE, -1 if run.step else 1000)


def in_a_list(run, size):
    run.add(size)


def in_native_code(run, size):
    run.native += size


def in_another_allocator(run, size):
    run.foreign += size


ROUTINES = {
    nothing: (),
    library_warms_up: (),
    ring_buffer: (),
    cleared_each_epoch: (Restraint(Release.CLEARS, "train.py:9"),),
    queue_drains: (),
}
# Each with what its source seems to promise.
LEAKS = [
    (in_a_list, ()),
    (in_a_list, (Restraint(Release.EVICTS, "train.py:8"),)),
    (in_a_list, (Restraint(Release.CAPS, "train.py:8", entries=4),)),
    (in_native_code, ()),
    (in_another_allocator, ()),
]


def run_program(seed, *, leaks):
    draw = random.Random(seed)
    (epochs, steps), routine = draw.choice(SHAPES), draw.choice(list(ROUTINES))
    (leak, promises), onset = draw.choice(LEAKS), draw.choice([0, 0.5])
    where = draw.choice(["train", "validate", "end"] if epochs >= 10 else ["train"])
    size = round(LEAK / ({"train": steps, "validate": 4, "end": 1}[where] * epochs * (1 - onset)))

    def at(place):
        def act(run):
            routine(run, place, steps)
            if leaks and place == where and run.step > onset * epochs * steps:
                leak(run, size)

        return act

    usage = defaultdict(Usage, {OUTPUTS: Usage("train.py:7", restraints=promises)})
    usage[ROUTINE] = Usage("train.py:3", restraints=ROUTINES[routine])
    seconds = draw.choice([0.001, 0.05, 2])
    return leak, Run(usage=usage).fit(
        epochs, steps, at("train"), validate=at("validate"), end_epoch=at("end"), seconds=seconds
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_healthy_program_draws_no_warning(seed):
    _, run = run_program(seed, leaks=False)
    assert run.warned_at == []


@pytest.mark.parametrize("seed", range(100, 160))
def test_a_leak_gets_no_all_clear_and_no_excuse(seed):
    leak, run = run_program(seed, leaks=True)
    statuses = {finding.holder: finding.status for finding in run.findings}
    assert "no leak found" not in run.closing_line
    assert statuses.get("model.routine") != "confirmed"
    if leak is in_a_list:
        assert statuses["model.outputs"] in ("confirmed", "suspected")
    else:
        assert None in statuses or "unexplained" in run.closing_line
