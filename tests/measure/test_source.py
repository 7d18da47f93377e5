"""Each program marks the line that must be found with ``# <-``. With no mark, none may be."""

import gc
import linecache
import textwrap
import warnings

import pytest

from memguard.measure.source.holder import Sought
from memguard.measure.source.program import Program
from memguard.measure.source.search import find_store
from memguard.records import Phase


@pytest.fixture
def check(tmp_path):
    def check(programs, path, *, owners=(), scope=None, keys=(), **evidence):
        files, expected = [], None
        for index, program in enumerate([programs] if isinstance(programs, str) else programs):
            file = tmp_path / f"module{index}.py"
            file.write_text(textwrap.dedent(program))
            compile(file.read_text(), "program", "exec")
            files.append(str(file))
            for number, line in enumerate(program.splitlines(), 1):
                if line.endswith("# <-"):
                    expected = f"{file}:{number}"
        store = find_store(Program(files), Sought(path.split("."), owners, scope, keys), **evidence)
        assert (store and store.location) == expected

    return check


def in_a_step(body):
    return f"""
class Net:
    def __init__(self):
        self.kept = make()
        self.kept.append(0)
    def on_train_start(self):
        self.kept = []
        self.kept = torch.zeros(3)
    def training_step(self, x, key):
{textwrap.indent(body, " " * 8)}
    def on_train_epoch_end(self):
        print(len(self.kept), self.kept.index(3), self.kept.compute())
        self.kept = self.kept[-5:]
        self.kept = self.kept.detach()
        self.kept = [each for each in self.kept if each]
        self.kept.sort(key=len)
        self.kept.clear()
        self.kept = None
class Unrelated:
    def training_step(self, x):
        self.kept.append(x)
"""


@pytest.mark.parametrize(
    "body",
    [
        "self.kept.append(x)  # <-",
        "self.kept.appendleft(x)  # <-",
        "self.kept.put(x)  # <-",
        "self.kept.setdefault(key, x)  # <-",
        "self.kept.setdefault(key, []).append(x)  # <-",
        "self.kept.setdefault(key, [])\nself.kept[key].append(x)  # <-",
        "if key not in self.kept:\n    self.kept[key] = []\nself.kept[key] += [x]  # <-",
        "heapq.heappush(self.kept, x)  # <-",
        "insort(self.kept, x)  # <-",
        "self.kept[key] = x  # <-",
        "self.kept['loss'].append(x)  # <-",
        "self.kept += x  # <-",
        "self.kept |= {x}  # <-",
        "self.kept = torch.cat([self.kept, x])  # <-",
        "self.kept = torch.cat([self.kept, x]).detach()  # <-",
        "self.kept = [*self.kept, x]  # <-",
        "self.kept = self.kept[:] + [x]  # <-",
        "self.kept = sorted(self.kept + [x])  # <-",
        "self.kept = torch.max(self.kept, x)  # <-",
        "self.kept = x[:, 0]  # <-",
        "self.kept: dict = {  # <-\n    'net': x,\n}",
        "self.kept.mul_(0.9).add_(x)  # <-",
        "self.kept.data.copy_(x)  # <-",
        "setattr(self, 'kept', x)  # <-",
        "self.register_buffer('kept', torch.cat([self.kept, x]))  # <-",
        "getattr(self, 'kept').append(x)  # <-",
        "self.__dict__.setdefault('kept', []).append(x)  # <-",
        "y, self.kept = self.rnn(x, self.kept)  # <-",
        "self.other, self.kept = None, x  # <-",
        "rows = self.kept\nrows.append(x)  # <-",
        "rows = self.kept\nrows = rows + [x]",
        "rows = self.kept if key else self.other\nrows.append(x)  # <-",
        "for rows in self.kept.values():\n    rows.append(x)  # <-",
        "for rows, y in zip(self.kept, x):\n    rows.append(y)  # <-",
        "add = self.kept.append  # <-\nadd(x)",
        "x.register_hook(self.kept.append)  # <-",
        "x.register_hook(lambda grad: self.kept.append(grad))  # <-",
        "x.register_hook(partial(list.append, self.kept))  # <-",
        "def hook(grad, rows=self.kept):\n    rows.append(grad)  # <-",
        "self.kept.append(x)  # <-\nself.kept.append(key)",
        "(\n    self\n    .kept  # <-\n    .append(x)\n)",
        "kept = []\nkept.append(x)",
        "print(self.kept)",
    ],
)
def test_a_store_beats_set_up_resets_trims_and_reads(check, body):
    check(in_a_step(body), "kept", owners=["Net"])


@pytest.mark.parametrize(
    "body",
    [
        "self.kept.update(x, key)  # <-",
        "self.kept(x, key)  # <-",
        "self.log('auc', self.kept(x, key))  # <-",
        "self.kept.update_state(x)  # <-",
        "self.kept[key](x)  # <-",
        "self.preds.append(x)\nself.kept.update(x)  # <-",
        "self.log('auc', self.kept.compute())",
    ],
)
def test_a_library_object_is_traced_to_the_line_that_feeds_it(check, body):
    check(in_a_step(body), "kept.preds", owners=["Net"])


HOOKS = """
class Net:
    def training_step(self, x):
        self.seen.append(x)  # train
    def validation_step(self, x):
        self.shared(x)
    def shared(self, x):
        self.seen.append(x)  # validation
    def on_save_checkpoint(self, x):
        self.seen.append(x)  # checkpoint
    def on_train_epoch_end(self):
        self.seen.append(self.x)  # epoch_end
    def on_fit_end(self):
        self.seen.append(self.x)  # between_fits
"""


@pytest.mark.parametrize("phase", [*Phase, None])
def test_the_phase_chooses_among_hooks_and_without_it_nothing_is_guessed(check, phase):
    check(HOOKS.replace(f"# {phase}", "# <-"), "seen", owners=["Net"], phase=phase)


def test_the_phase_chooses_a_branch(check):
    program = """
    class Norm:
        def forward(self, x):
            if self.training:
                self.seen.append(x.mean())
            else:
                self.seen.append(x)  # <-
    """
    check(program, "seen", owners=["Norm"], phase=Phase.VALIDATION)


def test_a_lambda_callback_takes_the_phase_of_its_keyword(check):
    program = """
    LOG = []
    first = LambdaCallback(on_train_batch_end=lambda batch, logs: LOG.append(logs))
    second = LambdaCallback(on_epoch_end=lambda epoch, logs: LOG.append(logs))  # <-
    """
    check(program, "LOG", phase=Phase.EPOCH_END)


def test_a_key_chooses_among_the_parts_of_a_dict(check):
    program = """
    class Net:
        def step(self, x, out):
            out["val"] = x
            self.history["train"].append(x)
            self.history["val"].append(x)  # <-
    """
    check(program, "history.val", owners=["Net"])


def test_the_parent_chooses_between_siblings(check):
    program = """
    class Net:
        def step(self, x):
            self.train_meter.values.append(x)
            self.val_meter.values.append(x)  # <-
    """
    check(program, "val_meter.values", owners=["Meter"])


def test_a_users_class_is_searched_before_the_line_that_calls_it(check):
    caller = "class Net:\n def step(self, x):\n  self.meter.update(x)"
    meter = "class Base:\n def update(self, x):\n  self.values.append(x)  # <-"
    check([caller, meter], "meter.values", owners=["Meter", "Base"])


def test_a_users_subclass_of_a_library_class_is_traced_to_its_caller(check):
    program = """
    class Score(AUROC):
        pass
    class Net:
        def __init__(self):
            self.score = Score()
        def step(self, x):
            self.score.update(x)  # <-
    """
    check(program, "score.preds", owners=["Score"])


def test_an_override_beats_the_method_it_replaces(check):
    program = """
    class Base:
        def step(self, x):
            self.rows.append(x)
    class Net(Base):
        def step(self, x):
            self.rows.append(x)  # <-
    """
    check(program, "rows", owners=["Net", "Base"])


def test_a_callback_may_store_into_the_model(check):
    program = """
    class Collect:
        def on_test_batch_end(self, trainer, module, outputs):
            self.rows.append(outputs)
            module.rows.append(outputs)  # <-
    """
    check(program, "rows", owners=["Net"])


@pytest.mark.parametrize("owner", ["Net", "type(self)", "self.__class__", "self"])
def test_a_class_attribute_is_found_however_it_is_reached(check, owner):
    program = f"""
    class Other:
        everyone = []
    class Net:
        everyone = []
        def __init__(self):
            {owner}.everyone.append(self)  # <-
    Other.everyone.append(object())
    """
    check(program, "everyone", owners=["Net"])


def test_a_property_leads_to_its_attribute(check):
    program = """
    class Net:
        @property
        def rows(self):
            return self._rows
        def step(self, x):
            self.rows.append(x)  # <-
    """
    check(program, "_rows", owners=["Net"])


def test_a_closure_fills_the_list_that_was_published_as_an_attribute(check):
    program = """
    class Net:
        def __init__(self):
            found = []
            self.activations = found
            self.register_forward_hook(lambda m, i, out: found.append(out))  # <-
    """
    check(program, "activations", owners=["Net"])


def test_a_parameter_is_followed_through_calls_into_another_file(check):
    caller = "class Net:\n def step(self, x):\n  util.record(x, self.rows)"
    util = """
    def record(value, into):
        into = into or []
        push(target=into, value=value)
    def push(value, target):
        target.append(value)  # <-
    """
    check([caller, util], "rows", owners=["Net"])


def test_a_global_is_followed_into_a_partial(check):
    program = """
    FEATURES = {}
    def keep(store, name, module, inputs, output):
        store[name].append(output)  # <-
    layer.register_forward_hook(partial(keep, FEATURES, "stem"))
    """
    check(program, "FEATURES")


def test_a_local_is_followed_into_the_object_that_it_is_given_to(check):
    program = """
    class Recorder:
        def __init__(self, sink):
            self.sink = sink
        def on_epoch_end(self, epoch, logs):
            self.sink.append(logs)  # <-
    def main():
        results = []
        fit(callbacks=[Recorder(results)])
    """
    check(program, "results", scope="main")


SCOPES = """
rows = []
def elsewhere(x):
    rows.append(x)  # None
def main(x):
    rows = []
    rows.append(x)  # main
def factory():
    rows = ()
    def inner(x):
        nonlocal rows
        rows += (x,)  # factory inner
def default(x, rows=[]):
    rows.append(x)  # default
"""


@pytest.mark.parametrize("scope", [None, "main", "factory", "inner", "default", "missing"])
def test_the_scope_chooses_among_variables_of_one_name(check, scope):
    lines = [
        f"{line}  # <-" if str(scope) in line.partition("#")[2] else line
        for line in SCOPES.splitlines()
    ]
    check("\n".join(lines), "rows", scope=scope)


def test_a_local_kept_after_a_save_is_found(check):
    program = """
    def train():
        state = None
        for epoch in range(3):
            state = {"net": net.state_dict()}  # <-
            torch.save(state, path)
    """
    check(program, "state.net", scope="train")


def test_a_global_is_found_through_its_module(check):
    check(["LOG = []", "def step(x):\n state.LOG.append(x)  # <-"], "LOG")


@pytest.mark.parametrize("decorator", ["functools.lru_cache(maxsize=None)", "cache"])
def test_a_cached_function_gives_its_decorator(check, decorator):
    program = f"""
    class Data:
        @{decorator}  # <-
        def load(self, index):
            return read(index)
        def __getitem__(self, index):
            return self.load(index)
    """
    check(program, "load")


def test_a_registration_that_repeats_beats_one_that_runs_once(check):
    program = """
    class Net:
        def __init__(self):
            self.stem.register_forward_hook(print)
        def training_step(self, x):
            self.head.register_forward_hook(print)  # <-
    """
    check(program, "_forward_hooks", calls=["register_forward_hook"])


def test_a_registration_may_be_a_decorator(check):
    program = """
    def call(x):
        @tf.custom_gradient  # <-
        def rounded(x):
            pass
    """
    check(program, "_gradient_registry", calls=["custom_gradient"])


def test_a_notebook_cell_is_read_from_the_line_cache(monkeypatch):
    lines = ["def step(x):\n", "    LOG.append(x)\n"]
    monkeypatch.setitem(linecache.cache, "<cell-3>", (0, None, lines, "<cell-3>"))
    store = find_store(Program(["<cell-3>"]), Sought(["LOG"]))
    assert (store.location, store.function) == ("<cell-3>:2", "step")
    assert "<cell-3>" in linecache.cache


def test_bad_files_are_passed_over_and_nothing_is_left_behind(tmp_path):
    contents = {
        "broken.py": b"LOG.append(",
        "binary.py": b"LOG\xff\x00",
        "deep.py": b"LOG = " + b"+".join([b"LOG"] * 2000),
        "good.py": b"pattern = '\\d'\nLOG.append(pattern)\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    files = [str(tmp_path / name) for name in ["missing.py", *contents]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert find_store(Program(files), Sought(["LOG"])).location == f"{files[-1]}:2"
    assert not caught
    assert not set(files) & set(linecache.cache)


def test_a_search_makes_no_cyclic_garbage(tmp_path):
    (tmp_path / "net.py").write_text(HOOKS)
    gc.collect()
    files = [str(tmp_path / "net.py")]
    assert find_store(Program(files), Sought(["seen"], ["Net"]), phase=Phase.TRAIN)
    assert gc.collect() == 0
