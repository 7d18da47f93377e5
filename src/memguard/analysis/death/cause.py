"""Which row did not fit."""

from __future__ import annotations

import math

from memguard.analysis.death.rows import IN_NO_PASS, Rows, gauge_of, size_of
from memguard.analysis.holders import Part
from memguard.analysis.thresholds import KEEPS_PACE, LEEWAY, SUSPICION, TRUST, explains
from memguard.records import DeathCause, paths
from memguard.records.observations import Reading
from memguard.records.scene import Activity, Failure, Shortage

_IN_A_STEP = (Activity.FORWARD, Activity.BACKWARD, Activity.STEP)
_MAKING_A_COPY = (Activity.COPYING, Activity.LOADING, Activity.SAVING)


def is_a_death(failure: Failure, reading: Reading) -> bool:
    """cuDNN and cuBLAS fail vaguely on a card that is too full for their workspaces."""
    gauge = gauge_of(failure, reading)
    is_full = gauge is not None and gauge.limit.headroom < LEEWAY * gauge.limit.total
    return is_full or failure.shortage is not Shortage.AMBIGUOUS


def cause_of(rows: Rows) -> DeathCause:
    activity, shortage, room = rows.scene.activity, rows.failure.shortage, room_for_the_model(rows)
    has_grown = explains(rows.growth, room)
    if shortage in (Shortage.SHARED, Shortage.WORKER):
        return DeathCause.KEPT if has_grown else DeathCause.OTHERS
    is_building_alone = activity is Activity.BUILDING and not explains(_movable(rows), room)
    if is_building_alone or (rows.gauge and rows.model_needs > room):
        return DeathCause.MODEL
    if rows.released:
        return DeathCause.KEPT
    if copied(rows) or (activity in _MAKING_A_COPY and not has_grown):
        return DeathCause.COPY
    return _what_is_new(rows) or _what_is_largest(rows)


def room_for_the_model(rows: Rows) -> int:
    """If nothing else were kept."""
    return rows.free + rows.model + rows.step + _movable(rows)


def excess_of_the_batch(rows: Rows) -> float:
    """The share of it that lies beyond the largest before it."""
    if not rows.drawn.largest:
        return 0
    return max(0, 1 - math.prod(rows.drawn.largest) / max(1, math.prod(rows.batch)))


def copied(rows: Rows) -> Part | None:
    """A large holder that the failed statement reads, and has asked for as much again."""
    if rows.scene.activity not in IN_NO_PASS:
        return None
    for holding, size in rows.kept:
        if rows.past.steps and (entry := rows.entry_for(holding)) and entry.is_leak:
            continue  # it would have died of that
        is_read = not rows.scene.statement.reads.isdisjoint(paths.names(holding.route)[-1:])
        is_alike = KEEPS_PACE * size <= rows.requested <= TRUST * size
        if not rows.requested:  # much is free, so whatever it asked for was large
            is_alike = explains(rows.free, size) and not rows.has_piled_up(holding)
        is_large = explains(size + rows.wanted, room_for_the_model(rows) + rows.hidden)
        if is_read and is_alike and is_large and not rows.is_being_extended(holding):
            return holding, size
    return None


def _movable(rows: Rows) -> int:
    return max(rows.growth, size_of(rows.kept)) + size_of(rows.copies) + rows.others


def _what_is_new(rows: Rows) -> DeathCause | None:
    """Where earlier steps fitted, what this one had to share its room with."""
    if rows.past.steps < SUSPICION:
        return None
    sizes = {
        DeathCause.KEPT: rows.growth,
        DeathCause.COPY: size_of(rows.copies),
        DeathCause.OTHERS: min(rows.others, rows.gained - rows.growth),
        DeathCause.BATCH: rows.step_needs * excess_of_the_batch(rows),
    }
    cause = max(sizes, key=sizes.__getitem__)
    is_much = sizes[cause] > LEEWAY * (rows.step + rows.free)
    if is_much and explains(sizes[cause], rows.wanted - rows.free):
        return cause
    if explains(rows.others, room_for_the_model(rows) + rows.unexplained):
        return DeathCause.OTHERS
    had_no_room = rows.scene.activity in _IN_A_STEP and rows.in_pieces < rows.requested
    # A batch of the usual shape may still differ, if no step before can have had that much.
    is_unheard_of = rows.requested > rows.room_for_a_step + rows.growth + rows.others
    may_be_larger = had_no_room and rows.past.steps > TRUST
    may_be_larger = may_be_larger and (is_unheard_of or not rows.drawn.largest)
    return DeathCause.BATCH if may_be_larger else None


def _what_is_largest(rows: Rows) -> DeathCause:
    is_extending = any(rows.is_being_extended(holding) for holding, _ in rows.kept)
    is_the_steps = rows.scene.activity is not Activity.UPDATE and not is_extending
    in_native_code = max(0, rows.hidden - rows.growth)  # as TensorFlow's tape keeps
    the_step = DeathCause.BATCH if excess_of_the_batch(rows) > 1 / 2 else DeathCause.STEP
    sizes = {
        the_step: rows.step + (rows.wanted + in_native_code) * is_the_steps,
        DeathCause.KEPT: max(rows.growth, size_of(rows.kept)),
        DeathCause.COPY: size_of(rows.copies),
        DeathCause.OTHERS: rows.others,
        DeathCause.MODEL: LEEWAY * rows.model_needs,  # no other row is worth changing
    }
    return max(sizes, key=sizes.__getitem__)
