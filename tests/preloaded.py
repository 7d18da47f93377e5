"""Imports the modules that its arguments name, then forks a program for each line of its input.

It answers with the program's exit status. ``tests/programs.py`` starts it.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys


def next_job():
    """Returns in a child, so that the program ends as any other does, with its exit handlers."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def become(arguments, folder, variables, outputs, seconds):
    signal.alarm(seconds)
    os.chdir(folder)
    os.environ.update(variables)
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR), number)
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], folder
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.collect()
    become(**next_job())
