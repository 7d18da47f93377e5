"""Plain loops that leak in native code. ``python programs.py NAME OPTIONS`` prints the findings."""

import ctypes
import itertools
import json
import linecache
import os
import sys
import threading

import torch

import memguard

strdup, TEXT = ctypes.CDLL(None).strdup, b"x" * 2**19


def in_each_step(_):
    strdup(TEXT)  # each step


def at_each_end():
    strdup(TEXT * 8)  # each end


def with_descriptors(_):
    os.dup(0)
    strdup(TEXT)


def train(options, each_step=None, each_end=None, length=None):
    net = torch.nn.Linear(1024, 1024)  # its gradients outweigh a few steps of the leak
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
    with memguard.watch(net, optimizer, log_dir=None, **options) as guard:
        for epoch in guard.epochs(range(8)):
            for step in range(8):
                optimizer.zero_grad()
                rows = torch.ones(length(epoch, step) if length else 1, 1024)
                net(rows).sum().backward()
                optimizer.step()
                if each_step:
                    each_step(step)
                guard.step()
            if each_end:
                each_end()
    return guard


def over_a_cycle(options):
    batches = (torch.ones(2**17) for _ in range(10_000))
    with memguard.watch(torch.nn.Linear(1, 1), log_dir=None, **options) as guard:
        for step, _ in enumerate(itertools.cycle(batches)):  # cycle
            guard.step()
            if step == 400:
                return guard
    return guard


def profiled(options):
    with torch.profiler.profile():
        return train(options, in_each_step)


def beside_a_tracker(options):
    import memray

    with memray.Tracker("theirs.bin"):
        return train(options, in_each_step)


def without_memray(options):
    sys.modules["memray"] = None
    return train(options, in_each_step)


PROGRAMS = {
    "healthy": train,
    "steps": lambda options: train(options, in_each_step),
    "ends": lambda options: train(options, each_end=at_each_end),
    "descriptors": lambda options: train(options, with_descriptors),
    "shapes": lambda options: train(options, in_each_step, length=lambda _, step: 1 + step),
    "cycle": over_a_cycle,
    "profiled": profiled,
    "tracker": beside_a_tracker,
    "missing": without_memray,
}


def described(finding):
    path, _, number = (finding.location or ":0").rpartition(":")
    return {
        "line": linecache.getline(path, int(number)).strip(),
        "evidence": finding.evidence,
        "advice": " ".join([finding.help, *finding.fix_hints]),
    }


if __name__ == "__main__":
    report = PROGRAMS[sys.argv[1]](json.loads(sys.argv[2])).report
    tracing = threading.getprofile() or any("trace" in t.name for t in threading.enumerate())
    result = {"findings": list(map(described, report.findings)), "is_tracing": bool(tracing)}
    print(json.dumps(result | {"has_memray": "memray" in sys.modules}))
