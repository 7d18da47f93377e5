"""Input that can be read only once, such as a pipe, given to every process of a launch."""

from __future__ import annotations

import array
import os
import re
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

_RECORD = "MEMGUARD_INPUT"  # the descriptor of what has come in on standard input so far
_BLOCK = 65536


class Inputs:
    """The launcher's standard input, and the pipes that the command names, as ``<(...)`` does."""

    def __init__(self, command: Sequence[str]) -> None:
        self._offsets: dict[int, int] = {}
        self._pipes: dict[int, _Pipe] = {}
        for number in {0, *map(int, re.findall(r"/(?:dev|proc/self)/fd/(\d+)", " ".join(command)))}:
            with suppress(OSError):
                kind = os.fstat(number).st_mode
                if stat.S_ISREG(kind) and _is_read_only(number):
                    self._offsets[number] = os.lseek(number, 0, os.SEEK_CUR)
                elif stat.S_ISSOCK(kind) or (stat.S_ISFIFO(kind) and _is_read_only(number)):
                    self._pipes[number] = _Pipe(number)

    @property
    def variables(self) -> dict[str, str]:
        return {_RECORD: str(self._pipes[0].record.fileno())} if 0 in self._pipes else {}

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """For the child that is started inside the block. Threads inherit the signal mask."""
        for number, offset in self._offsets.items():
            os.lseek(number, offset, os.SEEK_SET)
        with ExitStack() as stack:
            for pipe in self._pipes.values():
                stack.enter_context(pipe.replayed())
            yield


class _Pipe:
    """It is read only as fast as the child reads, into a file with no name: it may be secret."""

    def __init__(self, number: int) -> None:
        self._number, self._source = number, os.dup(number)
        self.record = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        os.set_inheritable(self.record.fileno(), True)
        self._reading = threading.Lock()

    @contextmanager
    def replayed(self) -> Iterator[None]:
        reader, writer = os.pipe()
        os.dup2(reader, self._number)
        os.close(reader)
        threading.Thread(target=self._feed, args=(writer,), daemon=True).start()
        try:
            yield
        finally:
            os.dup2(self._source, self._number)  # which closes the pipe, and ends the thread

    def _feed(self, writer: int) -> None:
        fed = 0
        with suppress(OSError), open(writer, "wb", buffering=0) as pipe:
            while block := self._read(fed):
                fed += pipe.write(block)

    def _read(self, offset: int) -> bytes:
        if block := os.pread(self.record.fileno(), _BLOCK, offset):
            return block
        with self._reading:  # the last child's thread may still be waiting for more
            if self.record.tell() == offset:
                self.record.write(os.read(self._source, _BLOCK))
        return os.pread(self.record.fileno(), _BLOCK, offset)


def _is_read_only(number: int) -> bool:
    if os.name != "posix":
        return False
    import fcntl

    return fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def position() -> object:
    """Something that changes when this process reads its standard input."""
    with suppress(OSError, ValueError, AttributeError):
        if stat.S_ISREG(os.fstat(0).st_mode):
            with suppress(OSError):
                return sys.stdin.tell()
            return os.lseek(0, 0, os.SEEK_CUR)
        if _RECORD in os.environ:
            import fcntl
            import termios

            fcntl.ioctl(0, termios.FIONREAD, waiting := array.array("i", [0]))
            return os.fstat(int(os.environ[_RECORD])).st_size - waiting[0]
    return None
