import ctypes
import gc
import pickle
import random
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from memguard.measure.layers import InputRecorder, find_leaking_layer, replica
from tests.programs import KERAS, result_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(psutil, "heap_info"), reason="leaks through glibc"
)

LEAK = 64 * 1024


def leak(*_):
    ctypes.CDLL(None).malloc(LEAK)


class Leaky(nn.Module):
    def forward(self, x):
        leak()
        return x


class LeakyBackward(nn.Module):
    def forward(self, x):
        x = x * 2
        if x.requires_grad:
            x.register_hook(leak)
        return x


class LeakyInEval(nn.Module):
    def forward(self, x):
        if not self.training:
            leak()
        return x


class Stateful(nn.Module):
    """Draws from every stream, and changes itself by every route."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.through_closure = lambda x: self.norm(x)
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.outputs = []

    def forward(self, x):
        noise = random.random() + np.random.rand() + self.generators[1].random()
        x = self.through_closure(x) + noise + torch.rand(4, generator=self.generators[0])
        self.outputs.append(torch.zeros(LEAK))
        return x * len(self.outputs)


class Net(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(), last)
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 1)})

    def forward(self, x):
        return self.heads["a"](self.net(x))


def recorded(model, *inputs):
    recorder = InputRecorder(model)
    model(*inputs or [torch.ones(8, 4)])
    recorder.close()
    return recorder.shapes


def search(model, *inputs, training=True):
    return find_leaking_layer(model, training=training, inputs=recorded(model, *inputs))


def test_the_deepest_leaking_module_is_named_with_its_rate():
    found = search(Net(Leaky())).leak
    assert found.path == ".net[3]"
    assert found.bytes_per_call == pytest.approx(LEAK, rel=0.1)


@pytest.mark.parametrize(("layer", "when"), [(LeakyBackward, True), (LeakyInEval, False)])
def test_layers_run_in_the_mode_that_is_asked_for(layer, when):
    assert search(Net(layer()), training=when).leak.path == ".net[3]"
    assert search(Net(layer()), training=not when).leak is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_hide_a_leak(mode):
    model = Net(LeakyBackward())
    shapes = recorded(model)
    with mode():
        assert find_leaking_layer(model, training=True, inputs=shapes).leak.path == ".net[3]"


def test_a_leak_in_a_parents_own_code_names_the_parent():
    class Parent(nn.Sequential):
        def forward(self, x):
            leak()
            return super().forward(x)

    assert search(Net(Parent(nn.Tanh()))).leak.path == ".net[3]"


def test_a_list_that_grows_in_a_layer_is_no_native_leak():
    result = search(Net(Stateful()))
    assert (result.leak, result.note) == (None, "ran 8 layers in isolation, eagerly")


@pytest.mark.parametrize("training", [True, False])
def test_stock_modules_are_searched_and_found_healthy(training):
    class Zoo(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 8)
            self.attend = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.recur = nn.LSTM(8, 8, batch_first=True)
            self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 5, 3))

        def forward(self, tokens):
            return self.conv(self.recur(self.attend(self.embed(tokens)))[0])

    result = search(Zoo().train(training), torch.ones(2, 5, dtype=torch.long), training=training)
    assert result.leak is None
    assert int(result.note.split()[1]) >= 13


def test_training_is_the_same_with_a_search_between_backward_and_step():
    def train(inspect):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        model, hooked = Net(Stateful()), []
        model.net[0].register_forward_hook(lambda *_: hooked.append(1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        shapes = recorded(model)
        for _ in range(2):
            model(torch.randn(8, 4)).sum().backward()
            if inspect:
                assert "ran 8 " in find_leaking_layer(model, training=True, inputs=shapes).note
            optimizer.step()
        return [value.tolist() for value in model.state_dict().values()], hooked

    assert train(inspect=True) == train(inspect=False)


def test_a_copy_does_not_run_the_layers_finalizer():
    closed = []

    class Handle(nn.Identity):
        def __del__(self):
            closed.append(1)

    model = Net(Handle())
    assert search(model).note == "ran 7 layers in isolation, eagerly"
    gc.collect()
    assert not closed


def test_a_layer_that_refuses_made_up_inputs_is_skipped_without_its_message():
    class Picky(nn.Module):
        def forward(self, x):
            assert (x == 1).all(), "secret"
            return x

    result = search(nn.Sequential(Picky(), Leaky()))
    assert result.leak.path == "[1]"
    assert "skipped 1 " in result.note
    assert "model[0], as it raised AssertionError" in result.note
    assert "secret" not in result.note


def test_a_layer_too_large_to_copy_is_skipped(monkeypatch):
    monkeypatch.setattr(replica, "_MAX_BYTES", 50)
    assert "model.net[0], as it holds over 50 B" in search(Net(nn.Tanh())).note


def test_a_collective_is_never_called(tmp_path):
    class Synchronised(nn.Module):
        def forward(self, x):
            torch.distributed.all_reduce(x.detach())
            return x

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        result = search(nn.Sequential(Synchronised(), Leaky()))
    finally:
        torch.distributed.destroy_process_group()
    assert result.leak.path == "[1]"
    assert "skipped 1 " in result.note


def test_modules_inside_a_compiled_one_are_found():
    model = nn.Sequential(torch.compile(Net(LeakyInEval()), backend="eager"))
    result = search(model, training=False)
    assert result.leak.path == "[0].net[3]"
    assert "without torch.compile" in result.note


def test_the_search_declines_while_another_thread_draws_random_numbers():
    stop = threading.Event()

    def draw():
        while not stop.wait(0.001):
            random.random()

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        result = search(Net(Leaky()))
    finally:
        stop.set()
        thread.join()
    assert "not inspected: another thread" in result.note


def test_what_cannot_be_searched_says_why():
    assert "no module's input shapes" in find_leaking_layer(Net(Leaky()), training=True).note
    assert "dict is neither" in find_leaking_layer({}, training=True).note
    assert InputRecorder({}).shapes == {}


def test_nothing_is_printed_off_a_terminal_and_no_thread_is_left(capfd):
    threads = set(threading.enumerate())
    search(Net(nn.Tanh()))
    assert capfd.readouterr() == ("", "")
    assert set(threading.enumerate()) <= threads


def test_an_open_recorder_keeps_neither_model_nor_batch_alive():
    model, batch = Net(nn.Tanh()), torch.ones(8, 4)
    recorder = InputRecorder(model)
    model(batch)
    references = weakref.ref(model), weakref.ref(batch)
    del model, batch
    assert [reference() for reference in references] == [None, None]
    assert recorder.shapes[".heads['a']"].args[0].dims == (8, 4)
    recorder.close()


def test_a_recorded_model_pickles_without_memguard_and_closes_clean():
    model = nn.Sequential(nn.Linear(4, 1))
    recorder = InputRecorder(model)
    saved = pickle.dumps(model)
    recorder.close()
    assert b"memguard" not in saved
    assert torch.equal(pickle.loads(saved)(torch.ones(4)), model(torch.ones(4)))
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.fixture(
    scope="module",
    params=["keras tensorflow", "keras jax", "keras torch", "tf_keras tensorflow"],
)
def keras_fits(request):
    package, backend = request.param.split()
    program = Path(__file__).with_name("native_layers.py")
    return result_of(program, package, preload=KERAS, KERAS_BACKEND=backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "path"),
    [("functional", ".get_layer('inner').get_layer('last')"), ("subclassed", ".block.parts[3]")],
)
def test_a_keras_layer_is_named(keras_fits, model, path):
    result = keras_fits[model]
    assert (result["leak"] or {}).get("path") == path, result["note"]
    assert result["leak"]["bytes_per_call"] == pytest.approx(LEAK, rel=0.2)


@pytest.mark.slow
def test_every_layer_of_a_healthy_keras_model_is_searched_and_none_named(keras_fits):
    result = keras_fits["inspected"]["search"]
    assert result["leak"] is None
    assert result["note"].startswith("ran 12 layers")
    assert "skipped" not in result["note"]


@pytest.mark.slow
def test_a_search_in_mid_epoch_changes_no_weight_name_or_random_stream(keras_fits):
    assert keras_fits["inspected"]["state"] == keras_fits["bare"]["state"]
