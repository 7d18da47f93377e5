"""Hand-made records for the reporting tests."""

from dataclasses import replace

from memguard.records import (
    Breakdown,
    Finding,
    FixResult,
    Forecast,
    Kind,
    Limit,
    Memory,
    Outcome,
    Phase,
    Sample,
    Status,
    Summary,
)
from memguard.records.units import GIB, MIB

START = 1_800_000_000.0
LIMIT = Limit("cgroup", 16 * GIB, GIB)
FORECAST = Forecast(LIMIT, 3840, 38_400, START, epoch=3847, planned_epochs=100, before_end=False)
SPILL = FixResult("spill", True, "moved 56 tensors", 528 * MIB, 500 * MIB, 28 * MIB, 1, START + 9)
HOSTILE = 'cache["</script><img src=x onerror=alert(1)>\x1b[31m\n\u202e\\ é 😀"]'


def finding(**changes):
    leak = Finding(
        Kind.VALIDATION_LEAK,
        Status.CONFIRMED,
        Phase.VALIDATION,
        holder="model.val_outputs",
        location="train.py:41",
        function="validation_step",
        retained_bytes=28 * MIB,
        growth_bytes=4 * MIB,
        evidence="in 56 tensors, rising for 6 epochs",
        help="clear the list at the end of on_validation_epoch_end",
        fix_hints=('fix="safe" moves it to disk and keeps every value',),
        curve=tuple((START + 3 * n, 4 * MIB * n) for n in range(1, 8)),
    )
    return replace(leak, **changes)


def summary(*findings, **changes):
    breakdown = {"cpu": Breakdown(baseline=300 * MIB, parameters=18 * MIB, other_tensors=28 * MIB)}
    finished = Summary(
        outcome=Outcome.FINISHED, fits=1, epochs=7, findings=findings, breakdown=breakdown
    )
    return replace(finished, **changes)


def sample(number, in_use=None, rank=0, devices=("cpu",)):
    in_use = 300 * MIB + number * 1000 if in_use is None else in_use
    memory = {device: Memory(in_use, in_use + 50 * MIB, 0, LIMIT) for device in devices}
    phase = (Phase.TRAIN, Phase.VALIDATION, Phase.CHECKPOINT)[number % 3]
    return Sample(START + number, phase, memory, epoch=number // 3, step=number * 10, rank=rank)
