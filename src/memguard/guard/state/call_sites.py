"""The one owner of all histories, so that a new or copied callback finds its call site's."""

from __future__ import annotations

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from types import FrameType

from memguard.config import Config
from memguard.guard.fit import Fit
from memguard.guard.state.history import History
from memguard.measure.user_code import user_frames
from memguard.records import Outcome

_MOST_HISTORIES = 16

_histories: OrderedDict[Hashable, History] = OrderedDict()
_lock = threading.Lock()


def history_for(config: Config, fit: Fit) -> History:
    """The history of the call site that the current thread is in."""
    stack = tuple(map(_place, user_frames(threading.get_ident())))
    # The cases of a parametrised test share every line of their stacks.
    test = os.environ.get("PYTEST_CURRENT_TEST")
    site = (stack, config, fit.training, test, os.getpid(), threading.get_ident())
    with _lock:
        if site not in _histories:
            _histories[site] = History(config, fit)
        _histories.move_to_end(site)
        if len(_histories) > _MOST_HISTORIES:
            _histories.popitem(last=False)
        return _histories[site]


def _place(frame: FrameType) -> Hashable:
    """A notebook's cell is a new file each time it is edited, or even run."""
    if "get_ipython" in frame.f_globals and "__file__" not in frame.f_globals:
        return frame.f_code.co_name
    return frame.f_code.co_filename, frame.f_lineno


@atexit.register
def _close_unfinished() -> None:
    """Keras calls no hook after an exception, and a log left running reads as a kill."""
    for history in list(_histories.values()):
        if history.outcome is Outcome.RUNNING and history.run_log.written:
            history.outcome = Outcome.FAILED
            history.flush()
