"""The ``memguard`` logger and ``on_finding``."""

import pytest

import memguard
from tests.programs import run_python, write_program


def leak(**options):
    kept = []
    with memguard.watch(None, **options) as guard:
        for _ in guard.epochs(range(8)):
            kept.append(bytearray(2**20))


def test_the_function_hears_each_status_once_and_the_logger_the_confirmation(caplog):
    told = []
    with pytest.warns(memguard.LeakWarning):
        leak(on_finding=told.append)
    assert [finding.status for finding in told] == ["suspected", "confirmed"]
    assert [(r.name, r.levelname, r.finding) for r in caplog.records] == [
        ("memguard", "WARNING", told[-1])
    ]


def test_an_error_from_the_function_is_the_programs(monkeypatch):
    monkeypatch.delenv("MEMGUARD_STRICT")
    with pytest.raises(ZeroDivisionError):
        leak(on_finding=lambda _: 1 / 0)


def test_it_must_be_a_function():
    with pytest.raises(memguard.ConfigError, match="on_finding"):
        leak(on_finding="slack")


@pytest.mark.parametrize(
    ("setup", "beginning"),
    [
        ("", "LeakWarning: memguard"),
        ("logging.basicConfig(filename='log')", "LeakWarning: memguard"),
        ("logging.basicConfig(level='ERROR')", "LeakWarning: memguard"),
        ("logging.basicConfig()", "WARNING:memguard:"),
        ("logging.basicConfig(); logging.captureWarnings(True)", "WARNING:memguard:"),
    ],
)
def test_a_finding_is_printed_once(setup, beginning):
    source = f"""
        import logging, memguard
        {setup}
        kept = []
        with memguard.watch(None) as guard:
            for _ in guard.epochs(range(8)):
                kept.append(bytearray(2**20))
    """
    printed = run_python(write_program(source)).stderr
    assert (printed.count("  where "), beginning in printed) == (1, True)
