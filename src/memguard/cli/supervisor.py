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

import psutil

_Process = subprocess.Popen[bytes]

_ENDING = ("SIGINT", "SIGQUIT", "SIGTERM")  # not SIGHUP, which a run under nohup outlives
_STOPPING = ("SIGTSTP", "SIGTTIN", "SIGTTOU")
_PR_SET_PDEATHSIG = 1

# A signal does not say whether it was sent to this process alone or, like Ctrl-C, to the child
# as well; and passing on a second Ctrl-C would cut the child's clean-up short. So a sibling of
# the child sits with the signals blocked, and is asked whether it has received the same one.
# It waits a little for it, since a scheduler signals a job's processes one by one.
_WITNESS = """
import os, signal, time
while asked := os.read(0, 1):
    for _ in range(50):
        if received := asked[0] in signal.sigpending():
            signal.sigwait(asked)
            break
        time.sleep(0.001)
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
        self._awaited = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        signal.signal(signal.SIGCHLD, lambda *_: None)  # without a handler it may be discarded
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        pipe, prepare = subprocess.PIPE, partial(_prepare_child, self._mask)
        # With the child's arguments, so that whoever picks processes by those picks it too.
        witness_command = [sys.executable, "-I", "-S", "-c", _WITNESS, *command[1:]]
        with subprocess.Popen(witness_command, stdin=pipe, stdout=pipe, bufsize=0) as witness:
            child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
            stop = None
            while child.poll() is None:
                number = self._take(self._awaited)
                if number != signal.SIGCHLD:
                    _pass_on(number, child, witness)
                if number in _numbers(_STOPPING) or number == signal.SIGCONT:
                    stop = None if number == signal.SIGCONT else number
                if stop and child.poll() is None and _is_stopped(child):
                    _stop_like_the_child(stop)
                    stop = None
        while late := signal.sigpending() & self._awaited:  # not meant for the next child
            self._take(late)
        return child.returncode

    def _take(self, numbers: Iterable[int]) -> int:
        number = signal.sigwait(numbers)
        self.was_told_to_end |= number in _numbers(_ENDING)
        return number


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


def _pass_on(number: int, child: _Process, witness: _Process) -> None:
    # A child that has left the group would not hear even of Ctrl-C.
    if _also_received(witness, number) and _is_in_this_group(child):
        # Only real-time signals queue, so the witness may have had two of another kind as one.
        while number < getattr(signal, "SIGRTMIN", signal.NSIG) and number in signal.sigpending():
            _also_received(witness, signal.sigwait([number]))
    elif not _is_overtaken(number):
        child.send_signal(number)


def _also_received(witness: _Process, number: int) -> bool:
    assert witness.stdin
    assert witness.stdout
    with suppress(OSError):
        if witness.poll() is None:  # or each write would raise one more SIGPIPE to ask about
            witness.stdin.write(bytes([number]))
            return witness.stdout.read(1) == b"\1"
    return False


def _is_overtaken(number: int) -> bool:
    """Stopping and continuing cancel each other while they are pending, also in the witness."""
    stops, pending = _numbers(_STOPPING), signal.sigpending()
    if number == signal.SIGCONT:
        return not pending.isdisjoint(stops)
    return number in stops and signal.SIGCONT in pending


def _is_in_this_group(child: _Process) -> bool:
    with suppress(ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return True


def _is_stopped(child: _Process) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
    return False


def _stop_like_the_child(number: int) -> None:
    """After Ctrl-Z, a shell waits for this process to stop. Returns once it is continued."""
    if signal.SIGCONT not in signal.sigpending():
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _numbers(names: Iterable[str]) -> set[int]:
    return {signal.Signals[name] for name in names}
