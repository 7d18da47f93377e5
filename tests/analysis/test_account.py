"""What the closing line may hold against a program outside its fits."""

import pytest

from memguard.analysis.account import account_of
from memguard.analysis.ledger import Ledger
from memguard.analysis.thresholds import Rules
from memguard.records import Gain
from memguard.records.observations import Moment, Observation
from memguard.records.units import MIB
from tests.simulated import Process


def ledger_of(*unheld):
    process, series = Process(), []
    for step, process.native in enumerate(unheld):
        at = Moment(serial=step, step=step, trained=step, is_outside=True)
        series.append(Observation(at, process.read(), process.walk()))
    return Ledger(series, Rules())


@pytest.mark.parametrize(("left", "counted"), [(0, 0), (64, 64), (128, 128), (500, 128)])
def test_unexplained_memory_at_the_last_look_counts_as_far_as_it_is_there_at_exit(left, counted):
    looks = 0, 0, 0, 128 * MIB
    gains = account_of(ledger_of(*looks), [], at_exit=ledger_of(*looks, left * MIB))
    assert gains == ((Gain("unexplained", counted * MIB),) if counted else ())
