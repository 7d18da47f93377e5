"""Source and containers that seem to bound a holder, read from whole programs."""

import pytest

from tests.programs import result_of, write_program

PROGRAM = """
    import collections, json, memguard

    recent, kept = collections.deque(maxlen=1000), []
    with memguard.watch(None) as guard:
        for e in guard.epochs(range(10)):
            for i, _ in enumerate(range(8)):
                item = b"x" * (2**20 + i)
                kept.append(item)
                {each_step}
                guard.step()
            {each_epoch}
    print(json.dumps([finding.holder for finding in guard.report.findings]))
"""


@pytest.mark.parametrize(
    ("each_step", "each_epoch", "leaks"),
    [
        pytest.param("recent.append(item)", "", ["kept"], id="a bounded twin"),
        pytest.param("if (i + 1) % 500 == 0: kept.clear()", "", ["kept"], id="never reached"),
        pytest.param("if (8 * e + i + 1) % 32 == 0: kept.clear()", "", [], id="across epochs"),
        pytest.param("", "if (e + 1) % 4 == 0: kept.clear()", [], id="by an unnamed epoch"),
    ],
)
def test_only_what_ends_the_growth_excuses_it(each_step, each_epoch, leaks):
    program = PROGRAM.format(each_step=each_step, each_epoch=each_epoch)
    assert result_of(write_program(program)) == leaks
