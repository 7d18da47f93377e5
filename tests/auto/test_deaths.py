"""Real programs run out of memory. With the advice applied, each finishes."""

import re
import signal
import sys

import pytest

import memguard
from tests.cli.launch import memguard_run, write_script
from tests.programs import TORCH, run_python, write_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and fork")

ROOM = """
    import os, resource, sys, psutil

    def leave_room(mebibytes, hard=False):
        most = psutil.Process().memory_info().data + mebibytes * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (most, most if hard else resource.RLIM_INFINITY))
"""
TRAINING = """
    import ctypes, memguard, torch
    from torch import nn

    # As on a card, a freed block is free. glibc's heap loses up to half of them, by chance.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD := -3, 65536)

    def mlp(width, depth):
        blocks = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth))
        return nn.Sequential(*blocks)

    def train(net, optimizer, batches, after=lambda loss: None):
        with memguard.watch(net, optimizer):
            for x in batches:
                optimizer.zero_grad()
                loss = net(x).pow(2).mean()
                loss.backward()
                optimizer.step()
                after(loss)
"""


def watched(program, **settings):
    pytest.importorskip("torch")
    values = "".join(f"\n    {name} = {value!r}" for name, value in settings.items())
    return run_python(write_program(ROOM + TRAINING + values + program), preload=TORCH)


def dies(cause, program, **settings):
    done = watched(program, **settings)
    death = memguard.load_report("memguard_logs").death
    assert (done.returncode, death.cause) == (1, cause), done.stderr
    assert done.stderr.count("memguard: out of memory") == 1
    return death


def finishes(program, **settings):
    done = watched(program, **settings)
    assert done.returncode == 0, done.stderr


def number_in(death, pattern):
    return int(re.search(pattern, " ".join(death.help))[1].replace(",", ""))


@pytest.mark.slow
def test_the_model():
    program = """
    leave_room(300)
    net = mlp(1024, 24)
    for layer in net[: 24 - 24 * PERCENT // 100]:
        layer.requires_grad_(False)
    train(net, getattr(torch.optim, OPTIMIZER)(net.parameters(), 0.1), [torch.ones(2, 1024)] * 3)
    """
    death = dies("model", program, OPTIMIZER="Adam", PERCENT=100)
    assert "plain SGD" in " ".join(death.help)
    finishes(program, OPTIMIZER="SGD", PERCENT=100)
    finishes(program, OPTIMIZER="Adam", PERCENT=number_in(death, r"(\d+)%"))


@pytest.mark.slow
def test_a_step():
    program = """
    leave_room(250)
    net = mlp(64, 24)
    train(net, torch.optim.SGD(net.parameters(), 0.1), [torch.ones(SIZE, 64)] * 2)
    """
    death = dies("step", program, SIZE=65536)
    assert (death.requested_bytes, death.largest[0].shape) == (2**24, (65536, 64))
    assert re.fullmatch(r"net\[\d+\]\[[01]\] \((Linear|ReLU)\)", death.module)
    finishes(program, SIZE=number_in(death, r" to ([\d,]+)"))


def test_a_batch():
    program = """
    leave_room(300)
    net = nn.TransformerEncoderLayer(32, 8, 32, batch_first=True)
    texts = [torch.ones(2, length, 32)[:, :CAP] for length in [20, 40, 30, 25, 35, 2500]]
    train(net, torch.optim.Adam(net.parameters()), torch.utils.data.DataLoader(texts, None))
    """
    death = dies("batch", program, CAP=9999)
    assert death.batch == "[2, 2500, 32]; the largest of 5 before was [2, 40, 32]"
    finishes(program, CAP=number_in(death, r"about \[2, (\d+)"))


@pytest.mark.slow
def test_what_is_kept():
    program = """
    leave_room(250)
    net, total = mlp(256, 4).eval(), 0
    with memguard.watch(net):
        for _ in range(150):
            loss = net(torch.ones(1024, 256)).pow(2).mean()
            total += loss.item() if IS_DETACHED else loss
    """
    death = dies("kept", program, IS_DETACHED=False)
    assert re.match(r"at .*:\d+, total .*\.item\(\)", death.help[0])
    finishes(program, IS_DETACHED=True)


@pytest.mark.slow
def test_a_copy():
    program = """
    leave_room(310)
    net = mlp(1024, 16)
    checkpoint = {"net": {name: each.clone() for name, each in net.state_dict().items()}}
    exec(LINE)
    train(net, torch.optim.Adam(net.parameters()), [torch.ones(2, 1024)] * 3)
    """
    line = re.match(r"del \w+", dies("copy", program, LINE="").help[0])[0]
    finishes(program, LINE=line)


@pytest.mark.slow
def test_the_workers(tmp_path):
    write_script(
        tmp_path,
        """
        import os, sys, time, numpy as np, psutil, torch

        class Rows(list):
            table = None

            def __getitem__(self, index):
                if self.table is None:
                    self.table = np.ones(200 * 2**20, "u1")
                return torch.ones(8)

        net, me = torch.nn.Linear(8, 1), psutil.Process()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(Rows(range(150)), num_workers=int(sys.argv[1]))
        for step, x in enumerate(loader):
            net(x).sum().backward(), optimizer.step(), time.sleep(0.02)
            held = sum(each.memory_full_info().uss for each in me.children()) if step == 140 else 0
            if held > 600 * 2**20:
                for each in (*me.children(), me):  # as the kernel would
                    each.kill()
        """,
    )
    options = "--set", "memory_limit=1 GiB", "train.py"
    assert memguard_run(tmp_path, *options, "4").returncode == -9
    report = memguard.load_report(tmp_path / "memguard_logs")
    assert (report.death.cause, report.death.help[-1][:17]) == ("others", "use fewer workers")
    assert memguard_run(tmp_path, *options, "2").returncode == 0
    report = memguard.load_report(tmp_path / "memguard_logs")
    assert [worker.holder for worker in report.workers] == ["dataset.table"] * 2
    assert report.breakdown["cpu"].workers == sum(worker.bytes for worker in report.workers)


def test_an_error_that_is_caught_is_no_death():
    done = watched("""
    leave_room(250)
    net, size = mlp(64, 24), 65536
    while size:
        try:
            train(net, torch.optim.SGD(net.parameters(), 0.1), [torch.ones(size, 64)])
            break
        except RuntimeError:
            size //= 2
    print(size)
    """)
    assert int(done.stdout) < 65536
    assert "out of memory" not in done.stderr
    assert memguard.load_report("memguard_logs").death is None


def death_under_the_command(folder, program):
    write_script(folder, ROOM + "    import time, numpy as np\n    leave_room(300)" + program)
    done = memguard_run(folder, "train.py")
    return done, memguard.load_report(folder / "memguard_logs").death


@pytest.mark.parametrize(("call", "status"), [("sys.exit", 0), ("sys.exit", 1), ("exit", 1)])
def test_a_handler_that_only_fails_the_program_does_not_save_it(tmp_path, call, status):
    program = f"""
    try:
        np.ones(2**30)
    except MemoryError:
        {call}({status})
    """
    done, death = death_under_the_command(tmp_path, program)
    assert (done.returncode, done.stderr.count("memguard: out of memory")) == (status, status)
    assert bool(death) == bool(status)


@pytest.mark.slow
def test_a_comprehension_whose_list_is_freed_by_the_error(tmp_path):
    program = """
    images = [np.ones(300_000, "u1") for _ in range(9000) if not time.sleep(0.001)]
    """
    done, death = death_under_the_command(tmp_path, program)
    assert (death.cause, "comprehension" in death.headline) == ("kept", True), done.stderr
    assert death.holds[0].place == "in the unfinished result"
    assert death.limit.headroom < death.holds[0].bytes / 4  # as it failed, not once that was freed


def test_a_copy_whose_error_gives_no_size(tmp_path):
    program = """
    table = np.ones(180 * 2**20, "u1")
    table.tobytes()
    """
    done, death = death_under_the_command(tmp_path, program)
    assert (death.cause, death.requested_bytes) == ("copy", None), done.stderr


def test_a_dataset_that_loads_everything_in_its_constructor(tmp_path):
    program = """
    class Images:
        def __init__(self):
            self.items = {}
            for number in range(999):
                self.items[number] = np.arange(2**19)

    Images()
    """
    done, death = death_under_the_command(tmp_path, program)
    assert death.help[0].startswith(f"at {death.location}, do not hold"), done.stderr


def test_it_is_explained_with_no_memory_left_and_no_limit_to_lift(tmp_path):
    program = """
    leave_room(100, hard=True)

    def main(records=[]):
        while True:
            records.append({"text": f"row {len(records)}" * 9})

    main()
    """
    write_script(tmp_path, ROOM + program)
    done = memguard_run(tmp_path, "train.py")
    death = memguard.load_report(tmp_path / "memguard_logs").death
    assert (done.returncode, death.cause, death.function) == (1, "kept", "main")
    assert "records holds" in done.stderr


@pytest.mark.parametrize(("limit", "cause"), [("200 MiB", "kept"), ("8 GiB", None)])
def test_a_kill_is_a_death_only_near_the_limit(tmp_path, limit, cause):
    program = """
    import time
    pages = []
    while (own := psutil.Process().memory_info()).rss - own.shared < 200 * 2**20:
        pages.append(b"x" * 2**20 + b"y")
        time.sleep(0.005)
    os.kill(os.getpid(), 9)
    """
    write_script(tmp_path, ROOM + program)
    done = memguard_run(tmp_path, "--set", f"memory_limit={limit}", "train.py")
    death = memguard.load_report(tmp_path / "memguard_logs").death
    assert (done.returncode, death and death.cause) == (-9, cause)
    assert ("pages holds" if cause else "no sign that memory ran out") in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_limited", [True, False])
def test_a_crash_is_put_down_to_memory_only_as_a_doubt_under_an_rlimit(tmp_path, is_limited):
    program = f"""
    import time
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if {is_limited}:
        leave_room(4096)
    pages = b"x" * 2**26 + b"y"
    time.sleep(2)
    os.abort()
    """
    write_script(tmp_path, ROOM + program)
    done = memguard_run(tmp_path, "train.py")
    assert done.returncode == -signal.SIGABRT
    assert memguard.load_report(tmp_path / "memguard_logs").death is None
    assert ("when the rlimit refuses it memory" in done.stderr) == is_limited


@pytest.mark.slow
@pytest.mark.parametrize(
    "loading", ["[load(n) for n in range(9999)]", "list(map(load, range(9999)))"]
)
def test_a_kill_while_a_result_is_gathered_points_at_that_statement(tmp_path, loading):
    program = f"""
    import time
    def load(number):
        if (own := psutil.Process().memory_info()).rss - own.shared > 300 * 2**20:
            os.kill(os.getpid(), 9)
        time.sleep(0.01)
        return b"x" * 2**20 + b"y"
    pages = {loading}
    """
    write_script(tmp_path, ROOM + program)
    done = memguard_run(tmp_path, "--set", "memory_limit=300 MiB", "train.py")
    death = memguard.load_report(tmp_path / "memguard_logs").death
    line = (ROOM + program).splitlines().index(f"    pages = {loading}") + 1
    assert death.cause == "kept", done.stderr
    assert f"train.py:{line}, a result in the making" in death.help[0]


@pytest.mark.slow
def test_memory_that_only_the_counters_size_is_put_down_to_its_holder_and_the_users_line(tmp_path):
    pytest.importorskip("pyarrow")
    program = """
    import time, numpy as np, pyarrow as pa, pyarrow.compute as compute
    column, tables = pa.array(np.ones(2**19)), []
    compute.multiply(column, 2.0)
    leave_room(400)
    while True:
        tables.append(compute.multiply(column, 2.0))
        time.sleep(0.02)
    """
    write_script(tmp_path, ROOM + program)
    done = memguard_run(tmp_path, "train.py")
    death = memguard.load_report(tmp_path / "memguard_logs").death
    assert (death.cause, death.holds[0].place) == ("kept", "in tables"), done.stderr
    assert "train.py" in death.location


@pytest.mark.slow
def test_a_pickle_that_does_not_fit_is_to_be_written_to_a_file(tmp_path):
    program = """
    import pickle
    table = {{number: np.ones(2**15) for number in range(700)}}
    {save}
    """
    _, death = death_under_the_command(tmp_path, program.format(save="pickle.dumps(table)"))
    assert "dump in place of dumps" in death.help[-1]
    save = "pickle.dump(table, open(os.devnull, 'wb'), protocol=5)"
    assert death_under_the_command(tmp_path, program.format(save=save))[0].returncode == 0


def test_a_stack_in_a_model_s_own_method_is_a_copy():
    program = """
    class Net(nn.Linear):
        def score(self):
            return torch.cat(self.outputs).mean()

    net = Net(2, 2)
    leave_room(300)
    net.outputs = [torch.ones(2**20) for _ in range(45)]
    try:
        with memguard.watch(net) as guard:
            net.score()
    except RuntimeError:
        print(guard.report.death.cause)
    """
    done = run_python(write_program(ROOM + TRAINING + program), preload=TORCH)
    assert done.stdout.split() == ["copy"], done.stderr
