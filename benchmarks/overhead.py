"""What memguard adds to a program, and what other tools do."""

import importlib
import os
import sys
import time
from contextlib import nullcontext
from statistics import median

from stopwatch import Stopwatch

import memguard

_CALLBACKS = {
    "with_lightning": "memguard.lightning",
    "with_keras": "memguard.keras",
    "with_transformers": "memguard.transformers",
}
_OTHER_HOOKS = "setup", "state_dict", "set_model", "set_params"


def _program(name):
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"programs.{module}"), function)


def timed_guard(stopwatch, package):
    tool = importlib.import_module(package).MemGuard
    return stopwatch.subclass(tool, lambda name: name.startswith("on_") or name in _OTHER_HOOKS)


def figures(stopwatch, report, leaks=0):
    assert report.samples, "memguard watched nothing"
    assert len(report.findings) == leaks, report
    fixed, share = stopwatch.parts
    spent = {"inside": stopwatch.inside, "fixed": fixed, "share": share}
    return spent | {"seconds": stopwatch.whole - stopwatch.inside, "longest": stopwatch.longest}


def with_callback(name, epochs, leaks=0):
    program, stopwatch = _program(name), Stopwatch()
    guard = timed_guard(stopwatch, _CALLBACKS[name.partition(".")[0]])()
    with stopwatch.running():
        program([guard], epochs)
    return figures(stopwatch, guard.report, leaks)


def with_leak(name, epochs):
    return with_callback(name, epochs, leaks=1)


def unedited(name, epochs):
    """Attached as ``memguard run`` does it, but imported beforehand, as a callback is."""
    importlib.import_module("memguard.auto.guard")
    from memguard.auto import watcher
    from memguard.auto.scout import Scout
    from memguard.guard.program import Program
    from memguard.integrations.torch_hooks import Listener, listen_everywhere

    program, stopwatch, guarded = _program(name), Stopwatch(), []
    hooks = {name for name in vars(Listener) if not name.startswith("_")} | {"_exit"}
    scout = stopwatch.subclass(Scout, hooks.__contains__)(guarded.append, print)
    listen_everywhere(scout)
    watcher.Program = stopwatch.subclass(Program, {"__init__", "look", "end"}.__contains__)
    os.environ["MEMGUARD_RUN_DIR"] = "log"
    with stopwatch.running():
        watcher.watch_the_program()
        program(epochs)
        scout._exit()
        watcher._watchers[0]._end()
    return figures(stopwatch, memguard.load_report("log"))


def short_epochs(name, epochs):
    (net, optimizer, epoch), stopwatch = _program(name)(), Stopwatch()
    guard = memguard.watch(net, optimizer)
    with stopwatch.running():
        numbers = stopwatch.timed(guard.__enter__)().epochs(range(epochs))
        advance = stopwatch.timed(next)
        while advance(numbers, None) is not None:
            epoch()
        stopwatch.timed(guard.__exit__)(None, None, None)
    return figures(stopwatch, guard.report)


def search(name, epochs, trials=20):
    program, stopwatch = _program(name), Stopwatch()
    guard_class = timed_guard(stopwatch, _CALLBACKS[name.partition(".")[0]])
    program([], epochs)  # the framework's own first fit would flatter the share
    with stopwatch.running():
        for _ in range(trials):
            program([guard := guard_class()], epochs)
    return figures(stopwatch, guard.report)


def other_tools(name, epochs, most_pairs=3, enough_seconds=10):
    """They cost the same in every step, so short fits give their shares."""
    from memray import FileDestination, Tracker

    program = _program(name)

    def seconds(tool=None, callbacks=()):
        started = time.process_time()
        with tool or nullcontext():
            program(epochs) if name.startswith("plain.") else program([*callbacks], epochs)
        return time.process_time() - started

    seconds()  # the first fit in a process is slower
    # memray has no hooks to time, so fits with and without it take turns.
    nowhere = FileDestination(os.devnull, overwrite=True, compress_on_exit=False)
    pairs = []
    while len(pairs) < most_pairs and sum(map(sum, pairs)) < enough_seconds:
        pairs.append((seconds(Tracker(destination=nowhere)), seconds()))
    added = {"memray": median(traced / bare for traced, bare in pairs) - 1}
    for label, tool in getattr(sys.modules[program.__module__], "OTHER_CALLBACKS", {}).items():
        with Stopwatch().running() as stopwatch:
            seconds(callbacks=[stopwatch.subclass(tool)()])
        added[label] = stopwatch.share
    return added
