"""A leak is named wherever Python lets a program keep something."""

from pathlib import Path

import pytest

from tests.measure.leaking import Leak, assert_named, cases, small_heap, watch  # noqa: F401

pytest.importorskip("numpy")
pytestmark = pytest.mark.usefixtures("small_heap")

IN_OBJECTS = {
    "global": Leak("seen", "seen = []", "seen.append(chunk())  # here"),
    "attribute": Leak(
        "meter.values",
        """
        class Meter:
            def __init__(self):
                self.values = []
            def update(self, value):
                self.values.append(value)  # here
        meter = Meter()
        """,
        "meter.update(chunk())",
    ),
    "slot": Leak(
        "meter.values",
        """
        class Meter:
            __slots__ = ("unset", "values")
        meter = Meter()
        meter.values = []
        """,
        "meter.values.append(chunk())  # here",
    ),
    "private attribute": Leak(
        "meter._Meter__values",
        """
        class Meter:
            def __init__(self):
                self.__values = []
            def update(self, value):
                self.__values.append(value)  # here
        meter = Meter()
        """,
        "meter.update(chunk())",
    ),
    "class attribute": Leak(
        "Sample.every",
        """
        class Sample:
            every = []
            def __init__(self):
                self.pixels = chunk()
                Sample.every.append(self)  # here
        """,
        "Sample()",
    ),
    "inherited class attribute": Leak(
        "Tracker.log",
        """
        class Tracker:
            log = []
        class LossTracker(Tracker):
            def note(self, value):
                self.log.append(value)  # here
        tracker = LossTracker()
        """,
        "tracker.note(chunk())",
    ),
    "one of many lists": Leak(
        "bins[*]", "bins = [[0] * 3 for _ in range(3000)]", "bins[7].append(chunk())  # here"
    ),
    "a new attribute each epoch": Leak(
        "results",
        """
        class Results: ...
        results = Results()
        """,
        "setattr(results, f'epoch_{epoch}', chunk())  # here",
    ),
    "a new key each epoch": Leak(
        "results", "results = {}", "results[f'e{epoch}'] = chunk()  # here"
    ),
    "dataclass": Leak(
        "run.rows",
        """
        import dataclasses
        @dataclasses.dataclass(slots=True)
        class Run:
            rows: list = dataclasses.field(default_factory=list)
        run = Run()
        """,
        "run.rows.append(chunk())  # here",
    ),
    "namedtuple": Leak(
        "run.rows",
        """
        import collections
        run = collections.namedtuple("Run", "name rows")("first", [])
        """,
        "run.rows.append(chunk())  # here",
    ),
    "namespace": Leak(
        "run.rows",
        "import types; run = types.SimpleNamespace(rows=[])",
        "run.rows.append(chunk())  # here",
    ),
    "nested dict": Leak(
        "history['val']['maps']",
        "history = {'train': {}, 'val': {'maps': []}}",
        "history['val']['maps'].append(chunk())  # here",
    ),
    "key with a slash": Leak(
        "history[*]",
        "import collections; history = collections.defaultdict(list)",
        "history['val/maps'].append(chunk())  # here",
    ),
    "UserDict": Leak(
        "store.data",
        "import collections; store = collections.UserDict()",
        "store[epoch] = chunk()  # here",
    ),
    "linked list": Leak(
        "head",
        """
        class Link:
            def __init__(self, before):
                self.before, self.state = before, chunk()
        head = None
        """,
        "head = Link(head)  # here",
    ),
    "chain of tuples": Leak("state", "state = ()", "state = (state, chunk())  # here"),
}

IN_FUNCTIONS = {
    "closure": Leak(
        "log.<closure>.rows",
        """
        def make_log():
            rows = []
            def log(row):
                rows.append(row)  # here
            return log
        log = make_log()
        """,
        "log(chunk())",
    ),
    "chain of closures": Leak(
        "step",
        """
        def wrap(inner, mask):
            return lambda: (inner(), mask)
        step = print
        """,
        "step = wrap(step, chunk())  # here",
    ),
    "default argument": Leak(
        "log.<default>.rows",
        """
        def log(row, rows=[]):
            rows.append(row)  # here
        """,
        "log(chunk())",
    ),
    "default argument of a static method": Leak(
        "Log.add.<default>.rows",
        """
        class Log:
            @staticmethod
            def add(row, *, rows=[]):
                rows.append(row)  # here
        """,
        "Log.add(chunk())",
    ),
    "function attribute": Leak(
        "log.rows",
        """
        def log(row):
            log.rows.append(row)  # here
        log.rows = []
        """,
        "log(chunk())",
    ),
    "partial": Leak(
        "log.keywords['into']",
        """
        import functools
        def record(row, into):
            into.append(row)  # here
        log = functools.partial(record, into=[])
        """,
        "log(chunk())",
    ),
    "bound method": Leak(
        "log.__self__.rows",
        """
        class Log:
            def __init__(self):
                self.rows = []
            def add(self, row):
                self.rows.append(row)  # here
        log = Log().add
        """,
        "log(chunk())",
    ),
    "function cache": Leak(
        "load",
        """
        import functools
        @functools.cache  # here
        def load(index):
            return chunk()
        """,
        "load(epoch)",
    ),
    "method cache": Leak(
        "Batch.norm",
        """
        import functools
        class Batch:
            def __init__(self):
                self.pixels = chunk()
            @functools.lru_cache(maxsize=None)  # here
            def norm(self):
                return 1.0
        """,
        "Batch().norm()",
    ),
    "generator": Leak(
        "batches.<locals>.served",
        """
        def stream():
            served = []
            while True:
                served.append(chunk())  # here
                yield len(served)
        batches = stream()
        """,
        "next(batches)",
    ),
    "itertools.cycle": Leak(
        "batches",
        "import itertools; batches = itertools.cycle(chunk() for _ in range(99))  # here",
        "next(batches)",
    ),
    "stored exception": Leak(
        "failures",
        """
        failures = []
        def step():
            activations = chunk()
            raise ValueError(len(activations))
        """,
        """
        try:
            step()
        except ValueError as error:
            failures.append(error)  # here
        """,
    ),
}

IN_THE_STANDARD_LIBRARY = {
    "queue": Leak("jobs.queue", "import queue; jobs = queue.Queue()", "jobs.put(chunk())  # here"),
    "simple queue": Leak(
        "jobs", "import queue; jobs = queue.SimpleQueue()", "jobs.put(chunk())  # here"
    ),
    "thread-local": Leak(
        "local.rows",
        "import threading; local = threading.local(); local.rows = []",
        "local.rows.append(chunk())  # here",
    ),
    "context variable": Leak(
        "rows",
        "import contextvars; rows = contextvars.ContextVar('rows'); rows.set([])",
        "rows.get().append(chunk())  # here",
        "rows.set(None)",
    ),
    "thread": Leak(
        "writer.backlog",
        """
        import threading
        class Writer(threading.Thread):
            def __init__(self):
                super().__init__()
                self.backlog = []
        writer = Writer()
        """,
        "writer.backlog.append(chunk())  # here",
    ),
    "futures": Leak(
        "futures",
        """
        import concurrent.futures
        pool, futures = concurrent.futures.ThreadPoolExecutor(1), []
        """,
        """
        futures.append(pool.submit(chunk))  # here
        concurrent.futures.wait(futures)
        """,
        "pool.shutdown()",
    ),
    "values of a weak dict": Leak(
        "features.data",
        """
        import weakref
        class Key: ...
        features = weakref.WeakKeyDictionary()
        """,
        """
        key = Key()
        features[key] = (key, chunk())  # here
        """,
    ),
    "logging handler": Leak(
        "log.handlers[*].buffer",
        """
        import logging.handlers
        log = logging.getLogger("held")
        log.addHandler(logging.handlers.MemoryHandler(10**6))
        log.propagate = False
        """,
        "log.warning('%s', chunk())  # here",
        "log.handlers.pop().buffer.clear()",
    ),
    "handler of a logger that no variable names": Leak(
        "logging.getLogger('unnamed').handlers[*].buffer",
        """
        import logging.handlers
        logging.getLogger("unnamed").addHandler(logging.handlers.MemoryHandler(10**6))
        logging.getLogger("unnamed").propagate = False
        """,
        "logging.getLogger('unnamed').warning('%s', chunk())  # here",
        "logging.getLogger('unnamed').handlers.pop().buffer.clear()",
    ),
    "finalizers": Leak(
        "weakref.finalize._registry",
        """
        import weakref
        class Owner: ...
        owner = Owner()
        aside = [iter(weakref.finalize._registry.copy().items())]  # those of earlier imports
        weakref.finalize._registry.clear()
        """,
        "weakref.finalize(owner, len, chunk())  # here",
        "del owner; weakref.finalize._registry.update(aside[0])",
    ),
    "atexit": Leak(
        "<registered Writer.close>.__self__.buffer",
        """
        import atexit
        class Writer:
            def __init__(self):
                self.buffer = chunk()
            def close(self): ...
        """,
        "atexit.register(Writer().close)",
    ),
    "warnings": Leak(
        "__warningregistry__",
        "import warnings; warnings.simplefilter('default'); warnings.showwarning = lambda *_: None",
        "warnings.warn(str(epoch) * MIB)  # here",
    ),
    "another thread's local": Leak(
        "received",
        """
        import queue, threading
        jobs = queue.Queue()
        def write():
            received = []
            while (job := jobs.get()) is not None:
                received.append(job)  # here
                jobs.task_done()
        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        """,
        "jobs.put(chunk()); jobs.join()",
        "jobs.put(None); writer.join()",
    ),
}

OF_PLAIN_DATA = {
    "str": Leak("text", "text = ''", "text += 'x' * MIB  # here"),
    "bytes": Leak("blob", "blob = b''", "blob += bytes(MIB)  # here"),
    "bytearray": Leak("blob", "blob = bytearray()", "blob.extend(bytes(MIB))  # here"),
    "array": Leak(
        "codes", "import array; codes = array.array('b')", "codes.frombytes(bytes(MIB))  # here"
    ),
    "BytesIO": Leak("file", "import io; file = io.BytesIO()", "file.write(bytes(MIB))  # here"),
    "StringIO": Leak("file", "import io; file = io.StringIO()", "file.write('x' * MIB)  # here"),
    "memoryview": Leak("heads", "heads = []", "heads.append(memoryview(bytes(MIB))[:4])  # here"),
    "floats": Leak(
        "losses", "losses = []", "losses.extend(np.random.rand(MIB // 40).tolist())  # here"
    ),
    "NumPy scalars": Leak(
        "losses", "losses = []", "losses.extend(np.random.rand(MIB // 40))  # here"
    ),
    "short strings in a set": Leak(
        "names",
        "names = set()",
        "names.update(f'{epoch}{n:080}' for n in range(MIB // 180))  # here",
    ),
    "records": Leak(
        "rows",
        "rows = []",
        "rows += [{'step': n + 999, 'loss': n / 7} for n in range(MIB // 260)]  # here",
    ),
    "objects": Leak(
        "rows",
        """
        class Row:
            def __init__(self, n):
                self.step, self.loss, self.name = n + 999, n / 7, f"{n:0200}"
        rows = []
        """,
        "rows.extend(map(Row, range(MIB // 450)))  # here",
    ),
    "growing array": Leak(
        "scores", "scores = np.empty(0, np.uint8)", "scores = np.append(scores, chunk())  # here"
    ),
    "view of an array": Leak("heads", "heads = []", "heads.append(chunk()[:4])  # here"),
    "view of a buffer": Leak(
        "heads", "heads = []", "heads.append(np.frombuffer(bytes(MIB), np.uint8, 4))  # here"
    ),
    "strided view": Leak(
        "heads",
        "heads = []",
        "heads.append(np.lib.stride_tricks.sliding_window_view(chunk(), 64))  # here",
    ),
    "masked array": Leak(
        "maps",
        "maps = []",
        "maps.append(np.ma.masked_array(chunk()[::2].copy(), chunk()[::2] > 0))  # here",
    ),
}


@cases(IN_OBJECTS)
def test_a_holder_in_an_object_is_named(leak):
    assert_named(leak)


@cases(IN_FUNCTIONS)
def test_a_holder_in_a_function_is_named(leak):
    assert_named(leak)


@cases(IN_THE_STANDARD_LIBRARY)
def test_a_holder_in_the_standard_library_is_named(leak):
    assert_named(leak)


@cases(OF_PLAIN_DATA)
def test_plain_data_is_sized(leak):
    assert_named(leak)


@pytest.mark.parametrize(
    ("empty", "status", "bound"),
    [
        ("[None] * 100", "bounded", "100 entries, about 100.0 MiB"),
        ("np.empty(100, object)", "bounded", "100 entries, about 100.0 MiB"),
        ("[None] * 130_000", "suspected", "GiB, but the limit comes first"),
    ],
)
def test_a_preallocated_container_is_named_and_its_length_is_a_bound_if_it_fits(
    empty, status, bound, monkeypatch
):
    Path("memguard.yaml").write_text("memory_limit: 100 GiB")
    monkeypatch.setenv("MEMGUARD_CONFIG", "memguard.yaml")
    (note,) = watch(Leak("ring[*]", f"ring = {empty}", "ring[epoch] = chunk()")).report.notes
    assert (note.holder, note.status) == ("ring[*]", status)
    assert note.bound.endswith(bound)
