"""The line and the advice for growth that no object holds, each in a process with a clean heap."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.programs import TORCH, result_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's counters")
needs_memray = pytest.mark.skipif(not find_spec("memray"), reason="needs memray")


def run(name, **options):
    program = Path(__file__).with_name("programs.py")
    result = result_of(program, name, json.dumps(options), preload=TORCH)
    assert not result["is_tracing"]
    return result


def finding_of(name, **options):
    (finding,) = run(name, **options)["findings"]
    return finding


@needs_memray
@pytest.mark.slow
@pytest.mark.parametrize(("name", "line"), [("steps", "# each step"), ("ends", "# each end")])
def test_a_trace_gives_the_line_and_the_library_and_not_the_gradients(name, line):
    finding = finding_of(name, trace_native=True)
    assert finding["line"].endswith(line)
    assert "strdup in libc" in finding["evidence"]
    assert "trace_native" not in finding["advice"]


def test_a_healthy_run_never_loads_memray():
    result = run("healthy", trace_native=True)
    assert (result["findings"], result["has_memray"]) == ([], False)


@pytest.mark.slow
def test_with_no_signs_the_advice_is_to_trace():
    advice = finding_of("steps")["advice"]
    assert "trace_native=True" in advice
    assert not any(word in advice.lower() for word in ("pad", "keras", "session", "examples"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [("missing", "memguard-ml[native]"), pytest.param("tracker", "another", marks=needs_memray)],
)
def test_a_trace_that_cannot_be_made_says_why(name, reason):
    finding = finding_of(name, trace_native=True)
    assert reason in finding["evidence"].partition("gave no line")[2]
    assert not finding["line"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "evidence", "advice"),
    [
        ("descriptors", "open descriptors rose", "close each"),
        ("shapes", "rows had 8 shapes", "pad"),
        ("profiled", "torch's profiler is on", "stop it"),
        ("cycle", "itertools.cycle", "yield from"),
    ],
)
def test_a_sign_is_named_with_its_remedy(name, evidence, advice):
    finding = finding_of(name)
    assert evidence in finding["evidence"]
    assert advice in finding["advice"]
