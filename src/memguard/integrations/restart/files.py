"""Step 4 of a restart: the set-up runs again, and destroys nothing that the fit has written.

An audit hook sets such a file aside just before it is deleted, renamed or emptied. It is put back
as the fit resumes. A file is the fit's if it was last written while one was under way.
"""

from __future__ import annotations

import atexit
import glob
import os
import re
import shlex
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from memguard.durable import DRAFT, drafted
from memguard.errors import RestartError
from memguard.integrations.restart import databases
from memguard.integrations.restart.point import databases_folder, read_point
from memguard.interpreter.introspect import package_of
from memguard.measure.user_code import is_user_file
from memguard.reporting.log.folders import launched_ranks

STAMP = re.compile(r"[0-9a-f]{4,}|\d+")  # a time, a serial number or a random name
_WRITING = os.O_WRONLY | os.O_RDWR
_MOST_NOTED = 10_000
_DESTROYING = re.compile(r"\b(rm|rmdir|mv|unlink)\b|\s-delete\b")
_ON_BEHALF = sys.stdlib_module_names | {"memguard", "fsspec"}  # they write for their caller
# Libraries that make a folder for the program's output, unlike a tracker's folder for its own run.
_FOR_OUTPUT = (
    "hydra",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
    "keras",
)


class _Writer(NamedTuple):
    """A function whose second argument is a file that it replaces, in native code."""

    function: str
    keyword: str  # of that argument
    owner: str = ""  # its class
    has_mode: bool = False  # as the third


NATIVE_WRITERS = {  # by module
    "torch": _Writer("save", "f"),
    "h5py": _Writer("__init__", "name", "File", has_mode=True),
    "safetensors.torch": _Writer("serialize_file", "filename"),
    "safetensors.numpy": _Writer("serialize_file", "filename"),
    "pyarrow.parquet": _Writer("__init__", "where", "ParquetWriter"),
}

started = time.time()


class _Journal:
    def __init__(self) -> None:
        self.written: set[str] = set()  # in this process
        self.appended: set[str] = set()
        self.made: list[str] = []  # by the set-up, for the program's output
        self.databases: set[str] = set()  # that the program's own set-up connected to
        self.variables: dict[str, str | None] = {}  # of the environment, before a fit set them
        self.read_once: str | None = None  # a pipe that the set-up opened by name
        self.is_set_up = False
        self.run: Path | None = None
        self.fitting: list[list[float]] = []  # files from these times are set aside
        self.made_before: list[str] = []
        self.links: dict[str, str] = {}  # that stand for a path of the first set-up's
        self.rank, self.pid, self.thread = launched_ranks()[0], os.getpid(), threading.local()

    @property
    def aside(self) -> Path:
        assert self.run
        return self.run / "set-aside" / f"rank{self.rank}"


journal = _Journal()


def watch() -> None:
    """As early as can be, and again once a library that writes in native code is imported."""
    _install()
    for module, writer in NATIVE_WRITERS.items():
        holder = sys.modules.get(module)
        holder = getattr(holder, writer.owner, None) if writer.owner else holder
        write = holder and getattr(holder, writer.function, None)
        if write and not hasattr(write, "_memguard_tells"):
            setattr(holder, writer.function, _telling(write, writer))


def protect(run: Path | None, fitting: list[list[float]]) -> None:
    """From now on, set aside what was written at those times."""
    journal.run, journal.fitting = run, fitting


def set_aside(path: str, *, is_emptied: bool = False, always: bool = False) -> None:
    """A second name keeps a file that is deleted or renamed. One that is emptied needs a copy."""
    for each in _below(path):
        details, kept = os.lstat(each), kept_at(each)
        is_fits = any(began <= details.st_mtime <= end for began, end in journal.fitting)
        if (always or is_fits) and not os.path.lexists(kept) and "__pycache__" not in each:
            (kept if stat.S_ISDIR(details.st_mode) else kept.parent).mkdir(
                parents=True, exist_ok=True
            )
            if stat.S_ISREG(details.st_mode) or stat.S_ISLNK(details.st_mode):
                _keep(each, kept, may_link=not is_emptied)


def kept_at(path: str) -> Path:
    drive, rest = os.path.splitdrive(path)
    return journal.aside / (drive.encode().hex() or "_") / rest.lstrip("\\/")


def _keep(path: str, kept: Path, *, may_link: bool) -> None:
    with suppress(OSError, NotImplementedError):  # another file system
        if may_link:
            return os.link(path, kept, follow_symlinks=False)
    with drafted(kept) as draft:
        shutil.copy2(path, draft, follow_symlinks=False)
    return None


def _below(path: str) -> Iterator[str]:
    if os.path.lexists(path) and not Path(path).is_relative_to(journal.run or path):
        yield path
        # What cannot be entered cannot be emptied either.
        if os.path.isdir(path) and not os.path.islink(path) and os.access(path, os.R_OK | os.X_OK):
            for name in os.listdir(path):
                yield from _below(os.path.join(path, name))


@cache
def _install() -> None:
    with suppress(KeyError, RestartError):  # a damaged point is reported as the fit begins
        run = Path(os.environ["MEMGUARD_RUN_DIR"]).absolute()
        if point := read_point(run):
            # The last process may have gone on writing after it saved, or been killed much later.
            protect(run, [*point.fitting[:-1], [point.fitting[-1][0], started]])
            journal.made_before = point.made
            atexit.register(_put_back_unless_resumed)
            if journal.rank == 0:
                databases.set_aside(point.databases, databases_folder(run, point.number))
    sys.addaudithook(_hear)


def _put_back_unless_resumed() -> None:
    if journal.run and not journal.is_set_up and journal.pid == os.getpid():
        put_back()


def put_back() -> None:
    """A file that is there again keeps its inode, since the program may have it open."""
    fitting, journal.fitting = journal.fitting, []
    for drive in journal.aside.glob("*/") if journal.aside.is_dir() else ():
        root = (bytes.fromhex(drive.name).decode() if drive.name != "_" else "") + os.sep
        for kept in sorted(drive.rglob("*")) if drive.is_dir() else ():
            path = Path(root, kept.relative_to(drive))
            if DRAFT in str(path):
                continue
            if kept.is_dir() and not kept.is_symlink():
                path.mkdir(parents=True, exist_ok=True)
            elif not path.is_file() or kept.is_symlink():
                path.unlink(missing_ok=True)
                shutil.move(kept, path)
            elif not path.samefile(kept):
                shutil.copy2(kept, path)
    shutil.rmtree(journal.aside, ignore_errors=True)
    with suppress(OSError):
        journal.aside.parent.rmdir()
    journal.fitting = fitting


def _telling(write: Callable[..., Any], writer: _Writer) -> Callable[..., Any]:
    @wraps(write)
    def told(*args: Any, **kwargs: Any) -> Any:
        path = args[1] if len(args) > 1 else kwargs.get(writer.keyword)
        mode = (args[2] if len(args) > 2 else kwargs.get("mode")) if writer.has_mode else "w"
        if mode == "w" and isinstance(path, str | os.PathLike):
            _hear("open", (path, mode, os.O_WRONLY | os.O_TRUNC))
        return write(*args, **kwargs)

    told._memguard_tells = True  # type: ignore[attr-defined]
    return told


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS and journal.pid == os.getpid() and not vars(journal.thread):
        journal.thread.is_busy = True
        try:
            with suppress(FileNotFoundError, ValueError):  # the call itself will say so
                _HANDLERS[event](*arguments)
        finally:
            del journal.thread.is_busy


def _absolute(path: Any, folder: int | None = None) -> str:
    """Empty for a descriptor, and for a name below one, as ``rmtree`` uses after its own event."""
    is_named = not isinstance(path, int) and folder in (None, -1)
    return os.path.abspath(os.fsdecode(path)) if is_named else ""


def _on_open(given: Any, _mode: object, flags: int) -> None:
    path = _absolute(given)
    if not flags & _WRITING:
        is_named_pipe = not journal.is_set_up and not path.startswith(("/dev/", "/proc/"))
        if is_named_pipe and not path.endswith((".py", ".pyc")) and Path(path).is_fifo():
            journal.read_once = path
    elif path and "__pycache__" not in path:
        _note(path, is_folder=False)
        if flags & os.O_APPEND and len(journal.appended) < _MOST_NOTED:
            journal.appended.add(path)
        if journal.fitting and flags & (os.O_TRUNC | os.O_EXCL) and os.path.isfile(path):
            set_aside(os.path.realpath(path), is_emptied=True)
            if flags & os.O_EXCL and path in journal.made_before:
                set_aside(path, always=True)
                os.remove(path)


def _on_mkdir(given: Any, _mode: int, folder: int | None) -> None:
    """A set-up that insists on a new folder gets one, if its first run made this."""
    if path := _absolute(given, folder):
        caller = sys._getframe(2)
        may_exist = "exist_ok" in caller.f_code.co_varnames and caller.f_locals["exist_ok"]
        is_from_before = path in journal.made_before and path not in journal.written
        if is_from_before and not (may_exist or journal.is_set_up) and os.path.isdir(path):
            _on_rmtree(path)
            set_aside(path, always=True)
            shutil.rmtree(path)
        _note(path, is_folder=True)


def _note(path: str, *, is_folder: bool) -> None:
    if len(journal.written) >= _MOST_NOTED or path in journal.written:
        return
    if is_folder and os.path.lexists(path):
        return
    journal.written.add(path)
    if not journal.is_set_up and not os.path.lexists(path):
        frame = _caller(sys._getframe(1), _ON_BEHALF)
        if is_user_file(frame.f_code.co_filename) or (
            is_folder and package_of(frame) in _FOR_OUTPUT
        ):
            journal.made.append(path)


def _caller(frame: FrameType, past: Collection[str]) -> FrameType:
    while frame.f_back and package_of(frame) in past:
        frame = frame.f_back
    return frame


def _is_the_programs_own() -> bool:
    """For a handler: whether its event is neither a library's doing nor memguard's."""
    return is_user_file(_caller(sys._getframe(3), sys.stdlib_module_names).f_code.co_filename)


def _on_rmtree(given: Any, folder: int | None = None) -> None:
    path = _absolute(given, folder)
    if old := journal.links.pop(path, None):  # the program takes it for a folder
        set_aside(old)
        os.remove(path)
        os.rename(old, path)
    elif journal.fitting and path:
        if journal.run and journal.run.is_relative_to(path):
            raise RestartError(
                f"memguard: the program deletes {path}, which holds the saved run; "
                "keep memguard's log folder outside it"
            )
        set_aside(path)


def _on_remove(given: Any, folder: int | None = None) -> None:
    if journal.fitting and (path := _absolute(given, folder)):
        set_aside(path)


def _on_rename(source: Any, target: Any, *folders: int | None) -> None:
    _on_rmtree(source, folders[0])
    _on_remove(target, folders[1])


def _on_truncate(given: Any, _length: int) -> None:
    if journal.fitting and (path := _absolute(given)):
        set_aside(path, is_emptied=True)


def _on_connect(given: Any) -> None:
    """A library's database, such as a tracker's, is about the process and not the run."""
    if not journal.is_set_up and _is_the_programs_own():
        journal.databases.add(_absolute(given))


def _on_variable(name: Any, *_value: object) -> None:
    if journal.is_set_up and _is_the_programs_own():
        journal.variables.setdefault(name := os.fsdecode(name), os.environ.get(name))


def _on_command(command: Any) -> None:
    """What another program does cannot be heard, so whatever it names is set aside."""
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command
    line = " ".join(map(os.fsdecode, words))
    if journal.fitting and _DESTROYING.search(line):
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for word in words:
            for path in glob.glob(os.path.expanduser(os.path.expandvars(word))):
                set_aside(os.path.abspath(path))


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.mkdir": _on_mkdir,
    "os.remove": _on_remove,
    "os.rename": _on_rename,
    "os.truncate": _on_truncate,
    "shutil.rmtree": _on_rmtree,
    "sqlite3.connect": _on_connect,
    "os.putenv": _on_variable,
    "os.unsetenv": _on_variable,
    "os.system": _on_command,
    "subprocess.Popen": lambda _program, command, *_: _on_command(command),
}
