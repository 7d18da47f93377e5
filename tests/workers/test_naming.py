"""What a finding says of growth inside the workers of a real loader."""

import linecache
from pathlib import Path

import pytest

from tests.programs import result_of

pytest.importorskip("torch")

MIB = 1 << 20
PROGRAM = Path(__file__).with_name("loading.py")
slow = pytest.mark.slow


def run(*arguments):
    result = result_of(PROGRAM, *arguments, preload=("torch",))
    (finding,) = result["findings"]
    assert (finding["kind"], result["remarks"]) == ("worker-growth", [])
    return finding, result["same"]


@pytest.mark.parametrize(
    ("leak", "method", "holder", "line"),
    [
        ("attribute", "fork", "dataset.seen", "self.seen.append"),
        ("nested", "fork", "dataset.dataset.datasets[*].seen", "self.seen.append"),
        ("cached", "fork", "decode", "functools.cache"),
        ("collator", "fork", "collate_fn.batches", "self.batches.append"),
        pytest.param("global", "spawn", "DECODED", "DECODED[", marks=slow),
        pytest.param("attribute", "forkserver", "dataset.seen", "self.seen.append", marks=slow),
    ],
)
def test_the_variable_and_the_line_are_named_and_the_samples_stay(leak, method, holder, line):
    finding, same = run(leak, method, "compare")
    file, _, number = finding["location"].rpartition(":")
    assert (finding["holder"], same) == (holder, True)
    assert line in linecache.getline(file, int(number))
    assert finding["growth_bytes"] == pytest.approx(8 * MIB, rel=0.2)


def test_copied_pages_are_put_down_to_the_container_that_is_read():
    finding, _ = run("copied", "fork")
    assert finding["holder"] == "dataset.captions"
    assert "copy-on-write" in finding["evidence"]


def test_no_variable_is_blamed_for_a_native_leak():
    finding, _ = run("native", "fork")
    assert (finding["holder"], finding["location"]) == (None, None)
    assert "no variable" in finding["evidence"]
