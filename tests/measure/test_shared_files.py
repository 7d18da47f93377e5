import mmap
import sys

import pytest

from memguard.measure.counters.shared_files import abandoned_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_unmapped_batches_of_our_own_workers_count(tmp_path):
    for name in ("torch_7_1_0", "torch_7_2_1", "torch_8_1_0", "another_7_1"):
        (tmp_path / name).write_bytes(b"x" * 2**16)
    with (tmp_path / "torch_7_2_1").open("r+b") as file, mmap.mmap(file.fileno(), 0):
        assert abandoned_bytes({7}, str(tmp_path)) == 2**16
    assert abandoned_bytes({7}, str(tmp_path)) == 2**17
