"""Runs a child so that whoever signals this process, or waits for it, notices no difference."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

_ENDING = ("SIGINT", "SIGQUIT", "SIGTERM")  # not SIGHUP, which a run under nohup outlives
_RELAYED = (*_ENDING, "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_PR_SET_PDEATHSIG = 1

# A signal does not say whether it was sent to this process alone or, like Ctrl-C, to the child
# as well; and passing on a second Ctrl-C would cut the child's clean-up short. So a sibling of
# the child sits with the signals blocked, and is asked whether it has received the same one.
_WITNESS = """
import os, signal, time
while asked := os.read(0, 1):
    time.sleep(0.05)
    received = asked[0] in signal.sigpending()
    if received:
        signal.sigwait(asked)
    os.write(1, bytes([received]))
"""


class Supervisor:
    """On Windows, where the console tells the child of Ctrl-C as well."""

    was_told_to_end = False

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The child's exit status, or the negated number of the signal that ended it."""
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "was_told_to_end", True))
        return subprocess.call(command, env=environment)


class _PosixSupervisor(Supervisor):
    def __init__(self) -> None:
        self._awaited = {signal.SIGCHLD, *(signal.Signals[name] for name in _RELAYED)}
        signal.signal(signal.SIGCHLD, lambda *_: None)  # without a handler it may be discarded
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        pipe, prepare = subprocess.PIPE, partial(_prepare_child, self._mask)
        witness_command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        with subprocess.Popen(witness_command, stdin=pipe, stdout=pipe, bufsize=0) as witness:
            child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
            while child.poll() is None:
                number = signal.sigwait(self._awaited)
                self.was_told_to_end |= signal.Signals(number).name in _ENDING
                if number != signal.SIGCHLD and not _also_received(witness, number):
                    child.send_signal(number)
        return child.returncode


def create() -> Supervisor:
    return _PosixSupervisor() if os.name == "posix" else Supervisor()


def end_like(status: int) -> int:
    """Die of the signal that the child died of, so that a shell's loop stops on Ctrl-C."""
    if status >= 0:
        return status
    import resource  # POSIX only, as are negative statuses

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # keep the child's core file
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os.kill(os.getpid(), -status)
    return 128 - status  # the first process of a container survives its own signals


def _prepare_child(mask: Iterable[int]) -> None:
    if sys.platform == "linux":  # SIGKILL cannot be passed on, so ask the kernel to
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _also_received(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin
    assert witness.stdout
    try:
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"\1"
    except OSError:
        return False
