"""Watched fits beside threads that do all that a walk could disturb. Prints what went wrong."""

import itertools
import json
import random
import sys
import threading
import time

import numpy as np

import memguard
from memguard.measure.walk.heap_search import HeapSearch
from memguard.measure.walk.roots import Subject

try:
    import torch
except ImportError:
    torch = None

SEED, FITS = map(int, sys.argv[1:])
errors, done, shared = [], threading.Event(), {}


def builds_tuples(rng):
    def part(_):
        time.sleep(rng.random() / 2000)
        return [bytes(10)]

    while not done.is_set():
        shared["batch"] = tuple(map(part, range(rng.randrange(1, 30))))


def resizes_an_array(rng):
    array = np.zeros(8)
    while not done.is_set():
        array.resize(rng.randrange(1, 50_000))
        time.sleep(rng.random() / 5000)


def grows_text_and_closes_generators(rng):
    def rows():
        kept = [np.ones(64)]
        while True:
            yield kept

    while not done.is_set():
        shared["rows"], text, data = rows(), "", bytearray()
        for _ in itertools.islice(shared["rows"], rng.randrange(200)):
            text += "x"
            data += b"x"
        shared["rows"].close()
        time.sleep(rng.random() / 2000)


def runs_autograd(rng):
    net = shared["net"] = torch.nn.Sequential(
        *(layer for _ in range(12) for layer in (torch.nn.Linear(32, 32), torch.nn.Tanh()))
    )
    while not done.is_set():
        outputs = [net(torch.ones(rng.randrange(1, 256), 32)) for _ in range(2)]
        shared["loss"] = torch.cat(outputs)[[0, 1], [1, 0]].square().sum()
        net.zero_grad()
        shared["loss"].backward()


def fit(number):
    kept = []
    options = {"log_dir": None, "min_growth": 2**18 + number, "fix": "safe"}
    with memguard.watch(shared.get("net"), **options) as guard:
        for _ in guard.epochs(range(8)):
            kept.append(np.ones(2**21, "u1"))
    return guard.report


workers = [builds_tuples, resizes_an_array, grows_text_and_closes_generators]
workers += [runs_autograd] if torch else []
threading.excepthook = lambda crash: errors.append(repr(crash.exc_value))
sys.setswitchinterval(1e-6)
threads = [
    threading.Thread(target=work, args=(random.Random(SEED + n),), daemon=True)
    for n, work in enumerate(workers)
]
for thread in threads:
    thread.start()
reports = [fit(number) for number in range(FITS)]
HeapSearch().walk(Subject(None), threading.get_ident())
done.set()
for thread in threads:
    thread.join()
print(
    json.dumps(
        {
            "errors": errors,
            "holders": [finding.holder for report in reports for finding in report.findings],
            "remarks": [remark for report in reports for remark in report.remarks],
            "switch_interval": sys.getswitchinterval(),
        }
    )
)
