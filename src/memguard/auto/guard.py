"""One fit of an unedited loop: a ``watch`` whose block nobody wrote."""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from memguard.errors import LeakError
from memguard.guard import faults
from memguard.guard.fit import Fit
from memguard.guard.monitor import Monitor
from memguard.integrations.checkpoints import save_loop_state
from memguard.integrations.ranks import torch_ranks
from memguard.integrations.torch_models import models_of, parameters_below
from memguard.interpreter.introspect import class_name
from memguard.loop.adapter import LoopAdapter
from memguard.loop.controls import LoopControls
from memguard.measure.user_code import user_frames
from memguard.measure.walk.roots import Subject
from memguard.records import Phase
from memguard.reporting import console, text
from memguard.runtimes.torch_optimizers import parameters_of

_STOPPED = 1  # the exit status: the rest of the script has not run
_MOST_SEARCHES = 8  # of the heap in one fit, since some loops make an optimizer for each step


class _FoundControls(LoopControls):
    def __init__(self) -> None:
        super().__init__(None, None, None, ())
        self.models: list[weakref.ref[Any]] = []
        self.successors: list[weakref.ref[Any]] = []  # the next fit's models
        self._searches = 0

    def add(self, optimizer: object) -> None:
        self._optimizers = [
            *(e for e in self._optimizers if e() is not None),
            weakref.ref(optimizer),
        ]
        self._searches += 1
        if self._searches <= _MOST_SEARCHES:
            known = {id(model()) for model in self.models}
            self.models += [weakref.ref(m) for m in models_of(optimizer) if id(m) not in known]

    def model(self) -> object:
        return self.models[0]() if self.models else None

    def subject(self) -> Subject:
        successors = [found for model in self.successors if (found := model()) is not None]
        return Subject(self.model(), super().subject().optimizers, companions=successors)

    def save(self, monitor: Monitor | None) -> str | None:
        nn, optimizers = sys.modules["torch"].nn, self.subject().optimizers
        models = [found for model in self.models if (found := model()) is not None]
        if not models:
            models = [nn.ParameterList(p for each in optimizers for p in parameters_of(each))]
        whole = models[0] if len(models) == 1 else nn.ModuleList(models)
        if monitor is None:
            return None
        return f"saved a checkpoint to {save_loop_state(whole, optimizers, monitor)}"


class AutoGuard(LoopAdapter):
    controls: _FoundControls

    def __init__(self) -> None:
        super().__init__(_FoundControls(), {})

    def begin(self, optimizer: object, announce: Callable[[str], None]) -> None:
        controls = self.controls
        controls.add(optimizer)
        rank, ranks = torch_ranks()
        frames = user_frames(threading.get_ident())
        self._is_in_function = any(f.f_code.co_flags & inspect.CO_OPTIMIZED for f in frames)
        model = "" if controls.model() is None else f"{class_name(type(controls.model()))}, "
        announce(f"a PyTorch loop ({model}{class_name(type(optimizer))})")
        self._begin_fit(lambda: Fit(controls.subject, rank=rank, ranks=ranks, can_halt=ranks == 1))
        self._trains = False  # or a later fit with a callback could not be restarted
        if rank == 0 and (words := self._shortfall(ranks)):
            faults.warn(f"memguard: {words}")
        # Nothing says that all ranks take the same steps, so a vote among them could hang.
        self._may_halt &= ranks == 1

    def add(self, optimizer: object) -> None:
        if self._monitor:
            self.controls.add(optimizer)

    def trains_the_same_model(self, optimizer: object) -> bool:
        """As one does that is made anew for each stage or epoch."""
        own = set(map(id, parameters_of(optimizer)))
        models = self.controls.models if self._monitor else ()
        return any(own & parameters_below(model()) for model in models)

    def end(self) -> None:
        self._end_fit(self.controls)

    def make_way_for(self, optimizer: object) -> None:
        """A fit is seen to be over only as the next takes a step, whose model is no leftover."""
        controls, known = self.controls, len(self.controls.models)
        if self._monitor and not self._batches[Phase.TRAIN]:  # the next fit's first batch began it
            self._monitor.retract_epoch()
        self.add(optimizer)
        controls.models, controls.successors = controls.models[:known], controls.models[known:]
        self.end()

    def doubt(self, words: str) -> None:
        if self._monitor:
            self._monitor.doubt(words)

    def give_way(self) -> None:
        """To a callback or a ``watch``, which will have the last word."""
        if monitor := self._let_go():
            monitor.leave(quietly=not monitor.has_findings)

    def end_with_the_process(self, error: BaseException | None) -> None:
        monitor = self._monitor
        if error is not None:
            self._fail(error)
        elif monitor and self._is_in_function and monitor.has_findings:
            monitor.leave()  # its variables are gone, which would read as a leak that has ended
        else:
            if monitor and self._is_in_function and monitor.has_risen_lately:
                self.doubt("memory rose in the last epoch, and was freed before it could be named")
            try:
                self.end()
            except LeakError as late:  # nothing that is raised now changes the exit status
                console.say(str(late))

    def _shortfall(self, ranks: int) -> str | None:
        if self._may_halt and ranks > 1:
            return "an unedited loop on several ranks is only warned; guard.step() can stop it"
        if self.config.on_limit == "warn":
            return None
        return (
            "before the limit, an unedited loop's models and optimizers are saved and the program "
            "ends; the loop cannot be resumed by itself. memguard.watch with guard.epochs(...) "
            "can restart it"
        )

    def _current_controls(self) -> LoopControls:
        return self.controls

    def _leave_the_loop(self) -> NoReturn:
        self.end()
        console.say(text.format_block("ending the program, since its loop cannot be left"))
        raise SystemExit(_STOPPED)
