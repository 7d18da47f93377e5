"""The one owner of all histories, so that a new or copied callback finds its call site's."""

from __future__ import annotations

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from inspect import CO_OPTIMIZED
from types import FrameType

from memguard.analysis.thresholds import CALL_SITES
from memguard.config import Config
from memguard.guard.cells import Cells, is_in_a_cell
from memguard.guard.fit import Fit
from memguard.guard.history import History
from memguard.measure.user_code import user_frames
from memguard.records import Outcome

_histories: OrderedDict[Hashable, History] = OrderedDict()
_cells = Cells()
_lock = threading.Lock()


def history_for(config: Config, fit: Fit) -> History:
    """The history of the call site that the current thread is in."""
    frames = user_frames(threading.get_ident())
    with _lock:
        stack = (*map(_place, frames), _cells.place(frames))
        site = (stack, config, fit.training, fit.task, program_key(), threading.get_ident())
        if site not in _histories:
            _histories[site] = History(config, fit)
        _histories.move_to_end(site)
        if len(_histories) > CALL_SITES:
            _histories.popitem(last=False)
        return _histories[site]


def program_key() -> Hashable:
    """Each test is a program of its own. The cases of one share every line of their stacks."""
    return os.getpid(), os.environ.get("PYTEST_CURRENT_TEST")


def _place(frame: FrameType) -> Hashable:
    if is_in_a_cell(frame):
        return frame.f_code.co_name if frame.f_code.co_flags & CO_OPTIMIZED else None
    return frame.f_code.co_filename, frame.f_lineno


@atexit.register
def _close_unfinished() -> None:
    """Keras calls no hook after an exception, and a log left running reads as a kill."""
    for history in list(_histories.values()):
        if history.outcome is Outcome.RUNNING and history.run_log.written:
            history.outcome = Outcome.FAILED
            history.flush()
