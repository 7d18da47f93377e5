"""What the spill tests share."""

import gc
import subprocess
import sys
import textwrap

from memguard.fixes.base import Protected
from memguard.fixes.spill import Spiller
from memguard.runtimes import mapped


def spill(*holders, folder=None, **protected):
    protected = Protected(**{name: frozenset(ids) for name, ids in protected.items()})
    gc.disable()
    try:
        return Spiller(folder).spill(list(holders), protected)
    finally:
        gc.enable()


def on_disk(value):
    if hasattr(value, "untyped_storage"):
        return mapped.is_mapped(value.untyped_storage().data_ptr())
    return mapped.is_mapped(value.ctypes.data)


def start(program, *arguments, **options):
    """Run a program that has ``np``, and a ``spill`` that writes to its first argument."""
    prelude = textwrap.dedent("""
        import os, sys
        import numpy as np
        from memguard.fixes.base import Protected
        from memguard.fixes.spill import Spiller
        spill = lambda *holders: Spiller(sys.argv[1]).spill(list(holders), Protected())
    """)
    command = [sys.executable, "-c", prelude + textwrap.dedent(program), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def output_of(program, *arguments, **options):
    with start(program, *arguments, **options) as child:
        output = child.stdout.read()
    assert child.returncode == 0
    return output.strip()
