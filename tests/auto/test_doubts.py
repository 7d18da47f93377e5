"""Loops that can be followed only in part, or that mark their steps late."""

import pytest

import memguard
from tests.programs import TORCH, result_of, run_python, write_program

torch = pytest.importorskip("torch")

PRELUDE = """
    import json, os, threading, torch, memguard

    net, batches = torch.nn.Linear(2, 2), torch.utils.data.DataLoader(range(10))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def epoch(each=list):
        for _ in batches:
            optimizer.step()
            each()
"""
ENDINGS = {
    "in the last epoch of a function": """
    def main():
        kept = []
        for number in range(12):
            epoch(lambda: number == 11 and kept.append(torch.ones(2**22)))

    main()
    """,
    "on another thread": """
    for _ in range(12):
        epoch()
    thread = threading.Thread(target=epoch)
    thread.start()
    thread.join()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_what_went_unwatched_gets_no_all_clear(ending):
    done = run_python("-m", "memguard", "run", write_program(PRELUDE + ending))
    assert "memguard: no leak confirmed in 12 epochs" in done.stderr


def test_inferred_steps_add_no_collective_to_ranks_that_differ():
    program = """
    def rank(index):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        meeting = f"file://{os.getcwd()}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=index, world_size=2)
        with memguard.watch(net, optimizer, on_limit="stop", log_dir=None):
            for _ in range(3 if index else 30):
                optimizer.step()
            torch.distributed.all_reduce(total := torch.tensor([100]))
        results.put(total.item())

    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    print(json.dumps([results.get(), results.get()]))
    """
    assert result_of(write_program(PRELUDE + program), preload=TORCH) == [200, 200]


@pytest.mark.filterwarnings("ignore::memguard.LeakWarning")
def test_a_loop_that_steps_twice_before_its_first_mark_is_still_a_stream():
    net, kept = torch.nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with memguard.watch(net, optimizer, on_leak="stop") as guard:
        for _ in torch.utils.data.DataLoader(range(300)):
            optimizer.step()
            optimizer.step()
            kept.append(torch.ones(2**18))
            guard.step()
    assert guard.stopped
