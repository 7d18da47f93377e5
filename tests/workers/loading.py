"""A loop over a loader whose workers leak in one way or another. Prints what memguard found."""

import ctypes
import functools
import hashlib
import json
import multiprocessing
import random
import sys
import time
from dataclasses import asdict

import numpy as np
import torch
from torch.utils import data

import memguard

KIB = 1024
DECODED = {}


class Healthy(data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.load(index)
        return index + random.random() + np.random.rand() + torch.rand(()).item()

    def load(self, index):
        pass


class Attribute(Healthy):
    def __init__(self):
        self.labels = list(range(5000))
        self.seen = []

    def load(self, index):
        self.seen.append(np.ones(128 * KIB, "u1"))


class Global(Healthy):
    def load(self, index):
        DECODED[len(DECODED), index] = np.ones(128 * KIB, "u1")


@functools.cache
def decode(index, offset):
    return np.ones(128 * KIB, "u1")


class Cached(Healthy):
    def load(self, index):
        decode(index, random.random())


class Copied(Healthy):
    def __init__(self):
        self.captions = [f"{number:01000}" for number in range(100_000)]

    def load(self, index):
        for _ in range(16):
            len(random.choice(self.captions))


class Native(Healthy):
    def load(self, index):
        ctypes.CDLL(None).strdup(b"x" * 128 * KIB)


class Stream(data.IterableDataset):
    def __iter__(self):
        for index in range(32):
            yield float(index)


class Collator:
    def __init__(self):
        self.batches = []

    def __call__(self, samples):
        self.batches.append(np.ones(512 * KIB, "u1"))
        return torch.tensor(samples)


def seed_numpy(worker):
    np.random.seed(worker)


LOADERS = {
    "healthy": lambda: {"dataset": Healthy()},
    "attribute": lambda: {"dataset": Attribute()},
    "nested": lambda: {"dataset": data.Subset(data.ConcatDataset([Attribute()]), range(64))},
    "global": lambda: {"dataset": Global()},
    "cached": lambda: {"dataset": Cached()},
    "copied": lambda: {"dataset": Copied()},
    "native": lambda: {"dataset": Native()},
    "collator": lambda: {"dataset": Stream(), "collate_fn": Collator()},
}


def train(leak, method, *, enabled):
    torch.manual_seed(0)
    loader = data.DataLoader(
        **LOADERS[leak](),
        batch_size=4,
        num_workers=1 if method == "spawn" else 2,
        persistent_workers=True,
        multiprocessing_context=multiprocessing.get_context(method),
        worker_init_fn=seed_numpy,
    )
    samples = hashlib.sha256()
    with memguard.watch(torch.nn.Linear(1, 1), log_dir=None, enabled=enabled) as guard:
        for _ in guard.epochs(range(10)):
            for batch in loader:
                samples.update(batch.numpy().tobytes())
                time.sleep(0.001)
                guard.step()
    assert loader.worker_init_fn is seed_numpy
    return guard.report, samples.hexdigest()


if __name__ == "__main__":
    leak, method, *compare = sys.argv[1:]
    report, samples = train(leak, method, enabled=True)
    same = samples == train(leak, method, enabled=False)[1] if compare else None
    findings = list(map(asdict, report.findings))
    print(json.dumps({"findings": findings, "remarks": report.remarks, "same": same}))
