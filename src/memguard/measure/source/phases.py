"""In which phase of training a line runs, judged by the hooks that lead to it."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from enum import IntEnum

from memguard.measure.source.names import Names, Scope, last_name, spans
from memguard.records import Phase


class PhaseMatch(IntEnum):
    """How well a line agrees with the phase in which the growth was measured."""

    WRONG = 0
    UNKNOWN = 1
    POSSIBLE = 2
    RIGHT = 3


# The first pattern that matches gives a function's own phase, then those it may be measured in.
_HOOKS = [
    (r"on_save_checkpoint|_?save(_checkpoint|_model)?", (Phase.CHECKPOINT, Phase.EPOCH_END)),
    (
        r"(on_)?(validation|test|predict)_(epoch_)?end",
        (Phase.VALIDATION, Phase.EPOCH_END, Phase.CHECKPOINT),
    ),
    (
        r"(on_)?(validation|test|predict)_\w+|(run_)?(val|valid|validate|eval|evaluate)(_\w+)?",
        (Phase.VALIDATION,),
    ),
    (r"on_\w*epoch_end|training_epoch_end", (Phase.EPOCH_END, Phase.CHECKPOINT)),
    (r"on_\w*epoch_(start|begin)", (Phase.EPOCH_END, Phase.TRAIN)),
    (
        r"train(ing)?_(step|batch|(one_)?epoch)|on_(train_)?batch_\w+|optimizer_step|backward"
        r"|on_(before|after)_(backward|optimizer_step|zero_grad)",
        (Phase.TRAIN,),
    ),
    (
        r"on_(fit|train)_(start|begin|end)|setup|teardown|configure_\w+|__init__|objective",
        (Phase.BETWEEN_FITS,),
    ),
]


def _hook_phases(name: str) -> tuple[Phase, ...]:
    return next((phases for pattern, phases in _HOOKS if re.fullmatch(pattern, name)), ())


def _fit(phases: tuple[Phase, ...], measured: Phase) -> PhaseMatch:
    if measured not in phases:
        return PhaseMatch.WRONG
    return PhaseMatch.RIGHT if measured == phases[0] else PhaseMatch.POSSIBLE


def _branch_phase(test: ast.expr) -> tuple[Phase | None, Phase | None]:
    """The phases of the two branches of ``if self.training`` or ``if stage == "val"``."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        taken, other = _branch_phase(test.operand)
        return other, taken
    word = last_name(test)
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq):
        word = str(getattr(test.comparators[0], "value", ""))
    if word in ("train", "training"):
        return Phase.TRAIN, Phase.VALIDATION
    if word in ("val", "valid", "validation", "eval"):
        return Phase.VALIDATION, None
    return None, None


class Phases:
    """Who calls whom in one file, by name, and the blocks that belong to one phase."""

    def __init__(self, names: Names) -> None:
        self._callers: dict[str, set[Scope]] = defaultdict(set)
        self._roles: dict[str | ast.AST, set[str]] = defaultdict(set)
        self._blocks: list[tuple[range, Phase]] = []
        self._statements: list[ast.If | ast.For | ast.While] = []
        for node, scope in names.nodes:
            if isinstance(node, ast.Call):
                self._callers[last_name(node)].add(scope)
            elif isinstance(node, ast.keyword) and node.arg and node.arg.startswith("on_"):
                # LambdaCallback(on_epoch_end=remember)
                self._roles[last_name(node.value) or node.value].add(node.arg)
            elif isinstance(node, ast.If):
                for body, phase in zip(
                    (node.body, node.orelse), _branch_phase(node.test), strict=True
                ):
                    self._note_block(body, phase)
            elif isinstance(node, ast.With):
                self._note_block(node.body, _declared_phase(node))
            if isinstance(node, ast.If | ast.For | ast.While):
                self._statements.append(node)

    def runs_once(self, scope: Scope, line: int) -> bool:
        """Whether a line is at the top level of its file, and in no loop."""
        return scope.node is None and self.innermost_loop(line) is None

    def blocks_around(self, line: int) -> list[ast.If | ast.For | ast.While]:
        """Outermost first."""
        return [each for each in self._statements if spans(each, line)]

    def innermost_loop(self, line: int) -> ast.stmt | None:
        return next(
            (b for b in reversed(self.blocks_around(line)) if not isinstance(b, ast.If)), None
        )

    def own_phase(self, scope: Scope) -> Phase | None:
        return next((phases[0] for phases in self._hooks(scope)), None)

    def fit(self, scope: Scope, line: int, measured: Phase | None) -> PhaseMatch:
        if measured is None:
            return PhaseMatch.UNKNOWN
        fit = self._function_fit(scope, measured, set())
        blocks = [phase for lines, phase in self._blocks if line in lines]
        if not blocks or measured == Phase.BETWEEN_FITS:
            return fit
        if blocks[-1] == measured:
            return PhaseMatch.RIGHT
        return PhaseMatch.WRONG if measured in (Phase.TRAIN, Phase.VALIDATION) else fit

    def _hooks(self, scope: Scope) -> list[tuple[Phase, ...]]:
        """The phases of each hook that a function is, or is given as."""
        name = getattr(scope.node, "name", "")
        roles = [name, *sorted(self._roles.get(name or scope.node or "", ()))]
        return list(filter(None, map(_hook_phases, roles)))

    def _function_fit(self, scope: Scope, measured: Phase, seen: set[Scope]) -> PhaseMatch:
        if scope.node is None:
            return PhaseMatch.UNKNOWN
        seen.add(scope)
        name = getattr(scope.node, "name", "")
        fits = [_fit(phases, measured) for phases in self._hooks(scope)]
        if not fits and name:
            callers = self._callers.get(name, set()) - seen
            fits = [self._function_fit(caller, measured, seen) for caller in callers]
        return max(fits, default=PhaseMatch.UNKNOWN)

    def _note_block(self, body: list[ast.stmt], phase: Phase | None) -> None:
        if body and phase:
            self._blocks.append((range(body[0].lineno, (body[-1].end_lineno or 0) + 1), phase))


def _declared_phase(block: ast.With) -> Phase | None:
    """The phase of ``with guard.phase("validation")``."""
    for item in block.items:
        call = item.context_expr
        if isinstance(call, ast.Call) and last_name(call) == "phase" and call.args:
            declared = getattr(call.args[0], "value", None)
            return next((phase for phase in Phase if phase == declared), None)
    return None
