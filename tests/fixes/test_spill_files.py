"""Spill files: few, nameless, private, gone with their data, and never the cause of a loss."""

import errno
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from memguard.fixes.spill import folders, segments
from memguard.records.units import KIB, MIB
from memguard.runtimes import mapped
from tests.fixes.spill_support import on_disk, output_of, spill, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def arrays(count=3):
    return [np.full(1024, float(number)) for number in range(count)]


def intact(kept):
    return all((array == number).all() for number, array in enumerate(kept))


def maps_in(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


def test_one_call_makes_one_map_no_name_and_no_descriptor(tmp_path):
    kept = arrays(100)
    descriptors = psutil.Process().num_fds()

    attempt = spill(kept, folder=tmp_path)

    assert attempt.note == f"moved 100 arrays (800.0 KiB) to {tmp_path}"
    assert maps_in(tmp_path) == 1
    assert psutil.Process().num_fds() <= descriptors
    assert not list(tmp_path.iterdir())


def test_only_new_values_move_in_a_later_call(tmp_path):
    kept = arrays()
    spill(kept, folder=tmp_path)

    assert spill(kept, folder=tmp_path).note == "everything is already on disk"
    kept.append(np.ones(1024))
    assert spill(kept, folder=tmp_path).note.startswith("moved 1 array (8.0 KiB)")


@pytest.mark.recent_torch
def test_the_file_goes_with_its_last_value(tmp_path):
    torch = pytest.importorskip("torch")
    kept = [*arrays(), torch.ones(1024)]
    spill(kept, folder=tmp_path)

    del kept[:3]
    assert maps_in(tmp_path) == 1
    assert kept[0].sum() == 1024
    kept.clear()
    assert maps_in(tmp_path) == 0


def test_a_long_run_makes_larger_files_and_in_the_end_declines(tmp_path, monkeypatch):
    already = mapped.count()
    monkeypatch.setattr(mapped, "count", lambda count=mapped.count: count() - already)
    monkeypatch.setattr(segments, "_FREELY_MADE_SEGMENTS", 2)
    monkeypatch.setattr(segments, "MOST_SEGMENTS", 12)
    kept, notes = [], []
    for number in range(60):
        kept.append(np.full(1024, float(number)))
        notes.append(spill(kept, folder=tmp_path).note)

    assert "8.0 KiB waits until there is enough for a file" in notes
    assert notes[-1].endswith("12 spill files are already mapped")
    assert sum(map(on_disk, kept)) > 24
    assert intact(kept)
    kept.clear()


def test_short_writes_are_continued(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:1000], at))
    kept = arrays()

    assert spill(kept, folder=tmp_path).note.startswith("moved 3 arrays")
    assert intact(kept)


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_disk_that_fills_keeps_what_moved_and_what_did_not(call, tmp_path, monkeypatch):
    allowed = [getattr(os, call)]

    def once(*arguments):
        if not allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        return allowed.pop()(*arguments)

    monkeypatch.setattr(os, call, once)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 8 * KIB)
    kept = arrays()

    attempt = spill(kept, folder=tmp_path)

    assert attempt.note.endswith(f"spill file in {tmp_path}: no space left on device")
    assert [on_disk(array) for array in kept] == [True, False, False]
    assert intact(kept)


def test_room_is_left_for_the_users_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500 * MIB))

    assert spill(arrays(), folder=tmp_path).note.endswith("under 1.0 GiB of disk would be left")


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("RLIMIT_FSIZE", "1 << 20", "file too large"),
        ("RLIMIT_AS", "psutil.Process().memory_info().vms + (8 << 20)", "cannot allocate memory"),
    ],
)
def test_a_real_limit_loses_nothing(limit, value, cause, tmp_path):
    program = f"""
        import psutil, resource
        kept = [np.ones(4 << 20)]
        resource.setrlimit(resource.{limit}, ({value}, -1))
        print(spill(kept).note, kept[0].sum() == 4 << 20)
    """
    assert output_of(program, tmp_path).endswith(f"{cause} True")


@pytest.fixture
def ram_folder(tmp_path, monkeypatch):
    folder = tmp_path / "ram"
    folder.mkdir()
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4", device="/dev/sda1"),
        SimpleNamespace(mountpoint=str(folder), fstype="tmpfs", device="tmpfs"),
    ]
    monkeypatch.setattr(folders.psutil, "disk_partitions", lambda all: mounts)
    return folder


def test_a_folder_in_ram_is_refused_also_through_a_link(ram_folder, tmp_path):
    (tmp_path / "link").symlink_to(ram_folder)

    attempt = spill(arrays(), folder=tmp_path / "link" / "spill")

    assert not attempt.applied
    assert f"{ram_folder}/spill is kept in RAM" in attempt.note


def test_the_default_folder_avoids_ram(ram_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(ram_folder))
    monkeypatch.chdir(tmp_path)

    assert spill(arrays()).note.endswith(f"to {tmp_path}")


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()

    assert "file/spill cannot be created" in spill(arrays(), folder=tmp_path / "file/spill").note


def test_windows_is_declined(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")

    assert spill(arrays()).note == "spilling is not available on Windows"


def test_edits_stay_in_their_process_and_values_outlive_exit_handlers(tmp_path):
    program = """
        import atexit
        atexit.register(lambda: print(kept[0][:3]))
        kept = [np.zeros(4096)]
        assert spill(kept).applied
        kept[0][0] = 1
        if os.fork() == 0:
            kept[0][1] = 2
            os._exit(0)
        os.wait()
    """
    assert output_of(program, tmp_path) == "[1. 0. 0.]"


def test_nothing_is_left_by_a_kill_in_the_middle_of_a_write(tmp_path):
    program = """
        import signal
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        spill([np.zeros(4096)])
    """
    with start(program, tmp_path) as child:
        assert child.wait() == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_anonymous_memory_never_rises_during_a_spill_and_then_falls(tmp_path):
    program = """
        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10

        kept = [np.ones(1 << 17) for _ in range(192)]
        levels, fsync = [anonymous()], os.fsync
        os.fsync = lambda file: levels.append(anonymous()) or fsync(file)
        spill(kept)
        print(max(levels) - levels[0], levels[0] - anonymous())
    """
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    rise, fall = map(int, output_of(program, tmp_path, env=environment).split())

    assert rise < 4
    assert fall > 185
