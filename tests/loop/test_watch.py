"""Plain loops: PyTorch, Fabric, TensorFlow and JAX."""

import gc
import itertools
import weakref
from pathlib import Path

import pytest
from tqdm import tqdm

import memguard
from memguard.records.units import MIB
from tests.findings import line_of, the_finding, what
from tests.limits import limit_above_now

torch = pytest.importorskip("torch")


class Norm(torch.nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked = self.num_batches_tracked + 0
        return super().forward(x)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), Norm(8), torch.nn.Linear(8, 1))


@pytest.fixture
def optimizer(model):
    return torch.optim.Adam(model.parameters())


def train_step(model, optimizer):
    optimizer.zero_grad()
    loss = model(torch.randn(16, 8)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def test_a_healthy_loop_is_quiet(model, optimizer, capsys):
    with memguard.watch(model, optimizer) as guard:
        for _ in guard.epochs(range(12)):
            train_step(model, optimizer)
    assert capsys.readouterr().err == "memguard: no leak found in 12 epochs\n"
    assert guard.report.breakdown["cpu"].optimizer_state > 0


@pytest.mark.parametrize("steps", [True, False], ids=["with steps", "without"])
def test_training_and_validation_leaks_are_told_apart(model, optimizer, steps):
    activations, predictions = [], []
    with memguard.watch(model, optimizer) as guard:
        for _ in guard.epochs(range(8)):
            for _ in range(4):
                train_step(model, optimizer)
                activations.append(torch.ones(2**16))
                if steps:
                    guard.step()
            with guard.phase("validation"):
                predictions.append(torch.ones(2**19))
    assert [(*what(f), round(f.growth_bytes / MIB)) for f in guard.report.findings] == [
        ("validation-leak", "predictions", "validation", 2),
        ("holder-growth", "activations", "train", 1),
    ]


@pytest.mark.parametrize("steps", [True, False], ids=["with steps", "without"])
def test_a_state_local_kept_after_saving(model, optimizer, steps):
    with memguard.watch(model, optimizer) as guard:
        for _ in guard.epochs(range(4)):
            for _ in range(3):
                train_step(model, optimizer)
                if steps:
                    guard.step()
            state = {"net": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, "last.pt")
    finding = the_finding(guard)
    assert what(finding) == ("checkpoint-retained", "state", "checkpoint")
    assert line_of(finding).startswith("state = {")
    assert finding.retained_bytes == 8


def test_plain_floats_are_one_finding_though_the_counters_overrate_them():
    scores = []
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(8)):
            scores.extend(torch.rand(60_000).tolist())
    assert the_finding(guard).holder == "scores"


def test_tensors_that_exist_anyway_or_lie_in_files_are_no_leak(model):
    samples, hard, shards = [torch.ones(2**18) for _ in range(8)], [], []
    model.hard = hard
    with memguard.watch(model) as guard:
        for epoch in guard.epochs(range(8)):
            hard.append(samples[epoch])
            shards.append(torch.from_file(f"shard{epoch}", shared=True, size=2**22))
    assert not guard.report.findings


def test_a_copy_of_the_weights_in_each_epoch():
    model, snapshots = torch.nn.Linear(512, 512), []
    with memguard.watch(model) as guard:
        for _ in guard.epochs(range(8)):
            snapshots.append({name: value.clone() for name, value in model.state_dict().items()})
    assert the_finding(guard).kind == "checkpoint-retained"


def test_garbage_that_has_grown_too_old_for_the_frequent_collections():
    gc.collect()
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(9)):
            record = {"payload": torch.ones(2**22)}
            record["self"] = record
            gc.collect(1)
    assert the_finding(guard).kind == "cycle-garbage"


def test_garbage_from_before_the_run_is_not_blamed_on_it(model):
    gc.collect()
    gc.disable()
    try:
        earlier = {"payload": torch.ones(2**23)}
        earlier["self"] = earlier
        del earlier
        with memguard.watch(model) as guard:
            for epoch in guard.epochs(range(8)):
                if epoch == 1:  # a warm-up that no walk can size
                    workspace = torch.UntypedStorage(2**24)
    finally:
        gc.enable()
    assert workspace.nbytes()
    assert not guard.report.findings


def test_a_loop_with_steps_and_no_epochs(model, optimizer):
    losses = []
    with memguard.watch(model, optimizer) as guard:
        for _ in range(200):
            losses.append(train_step(model, optimizer).detach().repeat(2**18))
            guard.step()
    finding = the_finding(guard)
    assert (finding.holder, finding.growth_per) == ("losses", "step")


def test_on_leak_stop_ends_the_epochs(model):
    kept = []
    with memguard.watch(model, on_leak="stop") as guard:
        for _ in guard.epochs(range(50)):
            kept.append(torch.ones(2**18))
    assert (len(kept), guard.stopped, guard.report.outcome) == (6, True, "stopped")
    assert "in 6 epochs" in str(guard.report)


def test_on_leak_stop_leaves_the_block_of_a_loop_with_no_epochs(model):
    kept = []
    with memguard.watch(model, on_leak="stop") as guard:
        for _ in range(1000):
            kept.append(torch.ones(2**18))
            guard.step()
    assert guard.stopped
    assert len(kept) < 300


@pytest.mark.parametrize("epochs", [6, 50])
def test_on_leak_raise(model, epochs):
    def program():
        kept = []
        with memguard.watch(model, on_leak="raise") as guard:
            for _ in guard.epochs(range(epochs)):
                kept.append(torch.ones(2**18))

    with pytest.raises(memguard.LeakError, match="kept grows"):
        program()


@pytest.mark.parametrize("own_save", [False, True])
def test_on_limit_stop_saves_first(model, optimizer, own_save, recwarn):
    kept, save = [], Path("mine.pt").touch if own_save else None
    options = {"on_limit": "stop", "memory_limit": limit_above_now(400 * MIB), "save": save}
    with memguard.watch(model, optimizer, **options) as guard:
        for _ in range(40):
            train_step(model, optimizer)
            kept.append(torch.ones(10 * 2**20))  # too large for malloc to take from free chunks
            guard.step()
    assert "running out" in str(recwarn.pop(memguard.MemGuardWarning).message)
    assert guard.stopped
    assert guard.report.samples[-1].memory["cpu"].limit.headroom > 0
    (path,) = Path().rglob("*.pt")
    if not own_save:
        saved = torch.load(path, weights_only=True)
        assert torch.equal(saved["model"]["0.weight"], model[0].weight)
        assert saved["optimizer"]["state"][0]["step"] == len(kept)


def test_a_guard_that_has_let_go_of_its_save_is_not_entered_again():
    with memguard.watch(None, on_limit="stop", save=print) as guard:
        guard.step()
    with pytest.raises(RuntimeError, match="last for one block"), guard:
        pass


def test_each_trial_that_leaks_raises(model):
    def trial():
        kept = []
        with memguard.watch(model, on_leak="raise") as guard:
            for _ in guard.epochs(range(8)):
                kept.append(torch.ones(2**18))

    for _ in range(3):
        with pytest.raises(memguard.LeakError):
            trial()


def test_a_leak_that_settles_and_returns_warns_again(model, recwarn):
    kept = []
    with memguard.watch(model) as guard:
        for epoch in guard.epochs(range(22)):
            if not 8 <= epoch < 14:
                kept.append(torch.ones(2**18))
    assert [w.category for w in recwarn].count(memguard.LeakWarning) == 2


@pytest.mark.recent_torch
def test_a_fix_that_stops_holding_is_no_longer_called_one(model):
    kept = []
    with memguard.watch(model, fix="safe") as guard:
        for epoch in guard.epochs(range(45)):
            if epoch == 14:
                assert the_finding(guard).status == "fixed"
            kept.append(torch.ones(2**20, requires_grad=epoch >= 14))
    finding = the_finding(guard)
    assert finding.status == "confirmed"
    assert "requires_grad" in finding.fixes[0].note


def test_epochs_from_a_progress_bar_of_unknown_length(model):
    with memguard.watch(model) as guard:
        assert next(guard.epochs(tqdm(itertools.count(5), disable=True))) == 5


def test_a_break_or_an_error_ends_the_watch(model):
    with memguard.watch(model) as guard:
        for _ in guard.epochs(range(10)):
            break
    assert guard.report.outcome == "finished"
    with pytest.raises(KeyError), memguard.watch(model) as guard:
        raise KeyError
    assert guard.report.outcome == "failed"


def test_misuse_gets_a_clear_error(model):
    with pytest.raises(RuntimeError, match="inside its block"):
        memguard.watch(model).step()
    with pytest.raises(memguard.ConfigError, match="patience"):
        memguard.watch(model, patients=3)
    with (
        memguard.watch(model) as guard,
        pytest.raises(ValueError, match="validation"),
        guard.phase("val"),
    ):
        pass


def test_the_guard_keeps_no_model_alive():
    model = torch.nn.Linear(2, 2)
    with memguard.watch(model) as guard:
        list(guard.epochs(range(3)))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert (reference(), guard.report.outcome) == (None, "finished")


def test_fabric(model, optimizer):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, optimizer)
    outputs = []
    with memguard.watch(model, optimizer) as guard:
        for _ in guard.epochs(range(8)):
            optimizer.zero_grad()
            fabric.backward(model(torch.randn(16, 8)).sum())
            optimizer.step()
            outputs.append(torch.ones(2**18))
    assert the_finding(guard).holder == "outputs"
    assert guard.report.breakdown["cpu"].optimizer_state > 0


def test_a_tensorflow_loop_that_retraces():
    tf = pytest.importorskip("tensorflow")
    net = tf.Module()
    net.weight = tf.Variable(tf.ones((8, 8)))

    @tf.function
    def update(rate):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(net.weight @ net.weight) ** 2)
        net.weight.assign_sub(rate * tape.gradient(loss, net.weight))

    with memguard.watch(net) as guard:
        for epoch in guard.epochs(range(8)):
            for step in range(5):
                update(0.01 / (1 + 5 * epoch + step))
    finding = the_finding(guard)
    assert (finding.kind, finding.holder) == ("retracing", "update")
    assert "40 traces" in finding.evidence
    assert line_of(finding).startswith("update(0.01")
    assert guard.report.breakdown["cpu"].parameters == 256


def test_a_jax_loop_that_replaces_its_parameters():
    jax = pytest.importorskip("jax")
    params, history = {"w": jax.numpy.ones((512, 512))}, []
    step = jax.jit(lambda params: jax.tree.map(lambda w: 0.99 * w, params))
    with memguard.watch(params) as guard:
        for _ in guard.epochs(range(8)):
            params = jax.block_until_ready(step(params))
            history.append(params)
    finding = the_finding(guard)
    assert (finding.holder, line_of(finding)) == ("history", "history.append(params)")
    assert finding.growth_bytes == pytest.approx(MIB, rel=0.01)
    assert guard.report.breakdown["cpu"].parameters == MIB


def test_a_cap_in_an_attribute_is_read_from_the_live_object():
    class Replay:
        def __init__(self):
            self.capacity, self.entries = 500, []

        def push(self, entry):
            self.entries.append(entry)
            if len(self.entries) > self.capacity:
                self.entries.pop(0)

    replay = Replay()
    with memguard.watch(None) as guard:
        for _ in guard.epochs(range(8)):
            replay.push(torch.ones(2**18))
    (note,) = guard.report.notes
    assert (note.status, "caps it at 500 entries" in note.bound) == ("bounded", True)


class Lru(dict):
    def __init__(self, most):
        self.most = most

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        if len(self) > self.most:
            del self[next(iter(self))]


def test_a_container_may_have_its_cap_in_its_own_class():
    small, cache = Lru(2), Lru(30)
    with memguard.watch(None) as guard:
        for epoch in guard.epochs(range(12)):
            small[epoch], cache[f"row {epoch}"] = 0, bytearray(2**20)
    (note,) = guard.report.notes
    assert (note.holder, note.status, guard.report.findings) == ("cache", "bounded", [])
    assert "caps it at 30 entries" in note.bound
