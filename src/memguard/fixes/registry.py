"""Every fix: what it suits, how it runs, and how it is offered. One that would decline is not."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memguard.analysis.entry import Entry
from memguard.analysis.evidence import Cause, Row
from memguard.analysis.kinds import phrases
from memguard.analysis.kinds.fit_leftover import is_gradient_registry
from memguard.config import Config
from memguard.fixes import clear_session, weaken
from memguard.fixes.base import Attempt
from memguard.fixes.collect import collect
from memguard.fixes.detach import Reach
from memguard.fixes.holders import HolderFixes
from memguard.fixes.trim import can_trim, trim
from memguard.records import paths

_REACH: dict[object, Reach] = {"safe": Reach.UNSEEN, "aggressive": Reach.ANY}


@dataclass(frozen=True)
class Job:
    """One finding, and the means to do something about it."""

    entry: Entry
    config: Config
    holders: HolderFixes
    has_session: bool

    @property
    def cause(self) -> Cause:
        return self.entry.cause

    @property
    def named_for_dropping(self) -> list[paths.Route]:
        cause, patterns = self.cause, self.config.drop
        if cause.is_covered_by(patterns):
            return list(cause.routes)
        return [route for route in cause.routes if paths.covers_routes(patterns, [route])]


@dataclass(frozen=True)
class Fix:
    name: str
    suits: Callable[[Job], bool]
    run: Callable[[Job], Attempt]
    hint: Callable[[Job], str | None]  # it tries the fix dry, and is None if that declines
    is_enabled: Callable[[Job], bool] | None = None  # if not by its name alone
    awaits_confirmation: bool = True
    is_enough: bool = False  # no later fix runs beside it


def plan(job: Job) -> Iterator[Fix]:
    for fix in FIXES:
        is_enabled = fix.is_enabled(job) if fix.is_enabled else fix.name in job.config.fixes
        if is_enabled and (job.entry.is_leak or not fix.awaits_confirmation) and fix.suits(job):
            yield fix
            if fix.is_enough:
                return


def offers(job: Job) -> dict[str, str]:
    """By the name of the fix, the gentlest first."""
    suited = sorted((fix for fix in FIXES if fix.suits(job)), key=lambda fix: fix.name == "drop")
    return {fix.name: hint for fix in suited if (hint := fix.hint(job))}


def _is_plain_holder(job: Job) -> bool:
    return job.cause.row is Row.HOLDER and not is_gradient_registry(job.cause)


def _then_collect(attempt: Attempt) -> Attempt:
    if attempt.applied:
        collect()
    return attempt


def _drop_old_entries(job: Job) -> Attempt:
    cause = job.cause
    # An epoch's worth, or that of one rise if those are rarer.
    gain = max(job.entry.per_epoch or 0, cause.trend.rate * cause.trend.span)
    keep = cause.entry_rate * gain / cause.trend.rate
    attempt = job.holders.drop_old_entries(job.named_for_dropping, keep)
    # Models and figures sit in cycles, so dropping them frees nothing by itself.
    return _then_collect(attempt) if cause.charged or cause.total("models") else attempt


def _offer_drop(job: Job) -> str | None:
    cause = job.cause
    if cause.total("feeds") or cause.usage.is_drawn_from or not job.holders.can_drop(cause.routes):
        return None  # its entries may be waiting to be trained on
    return f"drop=[{json.dumps(cause.holder, ensure_ascii=False)}] discards old entries"


def _offer_detach(job: Job) -> str | None:
    if phrases.is_mostly_data(job.cause):
        return None
    if job.holders.can_detach(job.cause.routes, Reach.UNSEEN):
        return 'fix="safe" lets go of these graphs, which no backward could use'
    if job.holders.can_detach(job.cause.routes, Reach.ANY):
        return 'fix="aggressive" detaches these graphs, though a later backward could use them'
    return None


def _may_spill(job: Job) -> bool:
    cause = job.cause
    plain = cause.total("size") - cause.total("graph_size")
    is_movable = bool(cause.total("tensors")) and not cause.total("buffer")
    return _is_plain_holder(job) and cause.grows and is_movable and plain >= job.config.min_growth


def _saying(hint: str, would_apply: Callable[[Job], bool]) -> Callable[[Job], str | None]:
    return lambda job: hint if would_apply(job) else None


FIXES = (
    Fix(
        "collect",
        lambda job: job.cause.row is Row.GARBAGE,
        lambda _: collect(),
        lambda _: 'fix="safe" runs the collector as the run goes on',
        awaits_confirmation=False,
    ),
    Fix(
        "trim",
        lambda job: job.cause.row is Row.SLACK and not (job.cause.bound or job.cause.is_pinned),
        lambda _: trim(),
        _saying(
            'fix="safe" gives free memory back as the run goes on',
            lambda job: can_trim(job.cause.device),
        ),
        awaits_confirmation=False,
    ),
    Fix(
        "weaken",
        lambda job: is_gradient_registry(job.cause),
        lambda _: _then_collect(weaken.weaken()),
        _saying(
            'fix="safe" weakens the registry, so that each graph dies with its model',
            lambda _: weaken.obstacle() is None,
        ),
    ),
    Fix(
        "drop",
        lambda job: _is_plain_holder(job) and job.cause.grows,
        _drop_old_entries,
        _offer_drop,
        is_enabled=lambda job: bool(job.named_for_dropping),
        is_enough=True,
    ),
    Fix(
        "drop",
        lambda job: not job.cause.grows and bool(job.cause.total("stale")),
        lambda job: job.holders.drop_state_dicts(job.cause.routes),
        lambda _: 'fix="aggressive" empties the stale state dict',
        is_enabled=lambda job: "drop" in job.config.fixes or bool(job.named_for_dropping),
        is_enough=True,
    ),
    Fix(
        "detach",
        lambda job: _is_plain_holder(job) and bool(job.cause.total("graph_size")),
        lambda job: job.holders.detach(job.cause.routes, _REACH.get(job.config.fix, Reach.DEAD)),
        _offer_detach,
    ),
    Fix(
        "spill",
        _may_spill,
        lambda job: job.holders.spill(job.cause.routes, unseen=job.config.fix == "safe"),
        _saying(
            'fix="safe" moves torch tensors and arrays to disk and keeps every value',
            lambda job: job.holders.can_spill(job.cause.routes),
        ),
    ),
    Fix(
        "clear_session",
        lambda job: job.has_session and job.cause.spans_fits and not job.cause.holdings,
        lambda _: clear_session.clear_session(),
        _saying(
            'fix="aggressive" clears the Keras session as each fit ends',
            lambda job: job.cause.row is not Row.GARBAGE and not clear_session.obstacle(),
        ),
    ),
)
