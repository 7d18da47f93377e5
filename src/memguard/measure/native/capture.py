"""Recording with memray, for one stretch, the allocations that survive it."""

from __future__ import annotations

import atexit
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from memguard.imports import own_imports
from memguard.records.units import GIB, MIB

_READER = Path(__file__).with_name("read_capture.py")
ROOM_FOR_TRACE = 128 * MIB  # memray's tables, and the process that reads them
ROOM_FOR_SYMBOLS = GIB  # naming native functions took 245 MiB with torch alone loaded
_SECONDS_TO_READ = 60
_RARELY = 1000  # milliseconds between memray's own readings of resident memory


class CannotTraceError(Exception):
    """Its text says why, to the user."""


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Stack(NamedTuple):
    """What one Python call stack allocated and nothing freed. Frames go innermost first."""

    size: int
    is_mapping: bool  # such a size counts pages that were never touched
    python: list[Frame]
    native: list[Frame]  # behind the largest part of it


class Capture:
    """It runs from its construction to ``stop``, and ends by itself if that call never comes."""

    def __init__(self, seconds: float, *, symbols: bool) -> None:
        _check_free_to_trace()
        with own_imports:
            memray = importlib.import_module("memray")
        self._pid = os.getpid()
        self._has_begun, self._must_end = threading.Event(), threading.Event()
        self._failure = ""
        with ExitStack() as files:
            # It has no name, so a run that is killed leaves nothing behind.
            self.file = files.enter_context(tempfile.TemporaryFile())
            path = f"/dev/fd/{self.file.fileno()}"
            make_tracker = partial(
                memray.Tracker,
                destination=memray.FileDestination(path, overwrite=True, compress_on_exit=False),
                file_format=memray.FileFormat.AGGREGATED_ALLOCATIONS,
                native_traces=symbols,
                memory_interval_ms=_RARELY,
            )
            # From every stack of the thread that starts it, memray cuts as many outer frames as
            # there were then. On the training thread, that would be the whole of the user's code.
            self._thread = threading.Thread(
                target=self._run, args=(make_tracker, seconds), name="memguard-trace", daemon=True
            )
            self._thread.start()
            self._has_begun.wait()
            if self._failure:
                raise CannotTraceError(f"memray would not start ({self._failure})")
            files.pop_all()
        atexit.register(self.discard)

    def stop(self) -> None:
        if os.getpid() == self._pid:  # memray switches itself off in a forked child
            self._must_end.set()
            self._thread.join()

    def discard(self) -> None:
        atexit.unregister(self.discard)
        self.stop()
        self.file.close()

    def _run(
        self, make_tracker: Callable[[], AbstractContextManager[object]], seconds: float
    ) -> None:
        try:
            with make_tracker():
                self._has_begun.set()
                self._must_end.wait(seconds)
        except Exception as error:
            self._failure = str(error) or type(error).__name__
        finally:
            self._has_begun.set()


def _check_free_to_trace() -> None:
    if sys.platform not in ("linux", "darwin"):
        raise CannotTraceError("memray does not run on this system")
    if find_spec("memray") is None:
        raise CannotTraceError("memray is missing (pip install 'memguard-ml[native]')")
    # memray takes the one profile hook, and cannot put back a hook that is written in C.
    if sys.getprofile() is not None or threading.getprofile() is not None:
        raise CannotTraceError("another profiler or memray tracker is running")


def read(captures: Sequence[Capture]) -> list[list[Stack]]:
    """In a process of its own: the symbols take hundreds of megabytes, and are never freed."""
    files = [capture.file.fileno() for capture in captures]
    job = {"files": files, "path": [each for each in sys.path if type(each) is str]}
    variables = {**os.environ, "DEBUGINFOD_URLS": ""}  # or memray would download symbols
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", _READER],
            input=json.dumps(job),
            env=variables,
            pass_fds=files,
            capture_output=True,
            text=True,
            timeout=_SECONDS_TO_READ,
            check=True,
        )
        found = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise CannotTraceError(f"its trace could not be read ({type(error).__name__})") from None
    return [
        [
            Stack(size, is_mapping, [Frame(*f) for f in python], [Frame(*f) for f in native])
            for size, is_mapping, python, native in stacks
        ]
        for stacks in found
    ]
