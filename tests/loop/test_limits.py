"""Leaks that the process's own counters do not show, or show only for a moment."""

import sys
from pathlib import Path

import pytest

from tests.programs import KERAS, TORCH, result_of, write_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and fork")

PRELUDE = """
    import json, os, resource, signal, sys, time
    import numpy as np, psutil, torch
    import memguard
    from tests.limits import limit_above_now

    MIB, kept = 2**20, []

    def run(batches, step, **options):
        with memguard.watch(torch.nn.Linear(1, 1), on_limit="stop", **options) as guard:
            for _ in guard.epochs(range(100)):
                for _ in batches:
                    step()
                    guard.step()
        return guard.report

    def limit_data(room):
        most = psutil.Process().memory_info().data + room
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
"""


def result(program):
    pytest.importorskip("torch")
    return result_of(write_program(PRELUDE + program), preload=TORCH)


def test_a_step_that_needs_room_for_a_moment_gets_it():
    outcome, leaked = result("""
    limit_data(400 * MIB)
    def step():
        np.ones(150 * MIB, "u1")
        kept.append(np.ones(8 * MIB, "u1"))

    report = run(range(4), step)
    print(json.dumps([report.outcome, 8 * len(kept)]))
    """)
    assert (outcome, leaked > 100) == ("stopped", True)


@pytest.mark.recent_torch
def test_a_spill_does_not_hide_an_rlimit():
    outcome, fixes = result("""
    limit_data(300 * MIB)
    report = run(range(20), lambda: kept.append(torch.ones(MIB // 4)), fix="safe")
    print(json.dumps([report.outcome, [fix.name for fix in report.findings[0].fixes]]))
    """)
    assert (outcome, fixes) == ("stopped", ["spill"])


def test_a_leak_in_a_worker_counts_towards_memory_limit():
    outcome, held = result("""
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            kept.append(b"x" * (2 * MIB))
            return index

    batches = torch.utils.data.DataLoader(Samples(), num_workers=1, persistent_workers=True)
    report = run(batches, list, memory_limit=limit_above_now(300 * MIB))
    (worker,) = psutil.Process().children()
    print(json.dumps([report.outcome, worker.memory_full_info().uss / MIB]))
    """)
    assert (outcome, 100 < held < 300) == ("stopped", True)


def test_a_killed_worker_is_recognised():
    outcome = result("""
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            if index == 9:
                time.sleep(0.5)  # or a batch on its way would fail first, with a broken connection
                os.kill(os.getpid(), signal.SIGKILL)
            return index

    try:
        with memguard.watch(None) as guard:
            for _ in torch.utils.data.DataLoader(Samples(), num_workers=1):
                guard.step()
    except RuntimeError:
        print(json.dumps([guard.report.outcome, "worker was killed" in str(guard.report)]))
    """)
    assert outcome == ["out of memory", True]


@pytest.mark.slow
def test_keras_cuts_a_validation_short_and_keeps_its_backup():
    pytest.importorskip("keras")
    program = write_program("""
    import json
    import keras, numpy as np
    from memguard.keras import MemGuard
    from tests.limits import limit_above_now, untouched_by_malloc

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, kept, epochs = np.ones((100, 4), "float32"), [], []
    model.fit(x, x, 50, validation_data=(x, x), verbose=0)
    leak = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: epochs.append(epoch),
        on_test_batch_begin=lambda *_, **__: epochs and kept.append(untouched_by_malloc(2**23)),
    )
    guard = MemGuard(on_limit="stop", memory_limit=limit_above_now(300 * 2**20))
    backup = keras.callbacks.BackupAndRestore("backup")
    options = {"validation_data": (x, x), "validation_batch_size": 1, "verbose": 0}
    model.fit(x, x, 50, epochs=9, callbacks=[leak, guard, backup], **options)
    print(json.dumps([guard.report.outcome, 8 * len(kept) < 300, backup.delete_checkpoint]))
    """)
    assert result_of(program, preload=KERAS) == ["stopped", True, True]
    assert list(Path("backup").iterdir())


def test_a_healthy_run_is_told_when_its_peak_follows_the_batch():
    remarks = result("""
    net = torch.nn.Linear(8, 4096)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    batches = [torch.ones(rows, 8) for rows in (64, 64, 64, 2000, 64, 6000, 64, 64)]
    with memguard.watch(net, optimizer, memory_limit="2 GiB") as guard:
        for x in torch.utils.data.DataLoader(batches, None):
            net(x).sum().backward(), optimizer.step()
    print(json.dumps(guard.report.remarks))
    """)
    (remark,) = remarks
    assert "follows the batch's shape, and was set by [6000, 8], which left" in remark
