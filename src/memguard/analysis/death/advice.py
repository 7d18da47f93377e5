"""A death in words: what did not fit, and what to change, from this run's figures."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest

from memguard.analysis import kinds
from memguard.analysis.death.cause import cause_of, copied, excess_of_the_batch, room_for_the_model
from memguard.analysis.death.rows import Rows, gathers_models
from memguard.analysis.evidence import Row
from memguard.analysis.holders import Part
from memguard.analysis.kinds import by_field, fragmentation, phrases
from memguard.analysis.thresholds import LEEWAY, RECENT, TRUST, explains
from memguard.records import HOST, Death, DeathCause, Gain, Phase, paths
from memguard.records.observations import Usage
from memguard.records.redaction import is_name
from memguard.records.scene import Activity, Shortage
from memguard.records.units import MIB, format_shape
from memguard.records.units import format_bytes as size

_NO_GRAD = "if nothing calls backward() on it, run this under torch.no_grad()"


def death_of(rows: Rows, phase: Phase = Phase.TRAIN, rank: int = 0) -> Death:
    scene, gauge, cause = rows.scene, rows.gauge, cause_of(rows)
    headline, *help_ = _ADVICE[cause](rows)
    if rows.failure.shortage is Shortage.WORKER:
        headline = f"a loader worker was killed; {headline}"
    if rows.is_fragmented:
        headline, help_ = _with_fragmentation(rows, cause, headline, help_)
    is_beside_a_step = cause in (DeathCause.KEPT, DeathCause.OTHERS) and not rows.growth
    margin = abs(gauge.limit.total - gauge.limit.used) if gauge else 0  # a kill may come beyond it
    if is_beside_a_step and rows.batch and explains(rows.step + rows.requested, margin + rows.step):
        help_.append(f"or {_smaller_batch(rows)}")
    tensors = [each for each in scene.tensors if each.device == rows.device]
    return Death(
        cause=cause,
        location=scene.statement.location,
        requested_bytes=rows.failure.requested,
        help=help_,
        headline=headline,
        device=rows.device,
        rank=rank,
        time=rows.reading.time,
        function=scene.statement.function,
        module=scene.module,
        activity=scene.activity.value,
        phase=phase,
        limit=rows.limit,
        batch=_batch_in_words(rows) if cause in (DeathCause.STEP, DeathCause.BATCH) else "",
        holds=tuple(Gain(place, each) for place, each in rows.in_words() if each >= MIB),
        largest=tuple(each for each in tensors[:TRUST] if each.bytes * each.count >= MIB),
        is_certain=rows.failure.shortage not in (Shortage.WORKER, Shortage.AMBIGUOUS),
    )


def _batch_in_words(rows: Rows) -> str:
    history = rows.drawn
    name = history.name if is_name(history.name) else ""
    words = f"{name} {format_shape(rows.batch)}".strip() if rows.batch else ""
    if rows.drawn.largest:
        words += f"; the largest of {history.earlier:,} before was {format_shape(history.largest)}"
    return words


def _with_fragmentation(
    rows: Rows, cause: DeathCause, headline: str, help_: list[str]
) -> tuple[str, list[str]]:
    is_host = rows.device == HOST
    state = f"the {'heap' if is_host else 'cache'} is fragmented"
    setting = fragmentation.MALLOC_SETTING if is_host else rows.card.setting
    cure = f"{size(rows.in_pieces)} is free, but only in pieces between other tensors"
    cure += f": set {setting}" if setting else ""
    if cause is DeathCause.KEPT and explains(rows.growth, rows.in_pieces):
        return f"{headline}, and {state}", [*help_, cure]  # the setting alone only buys time
    if cause is not DeathCause.STEP:
        return f"{state}, and {headline}", [cure, *help_]
    # If many steps would fit into the pieces, smaller steps would leave as much in smaller ones.
    is_beyond_the_step = setting and not explains(rows.step_needs, rows.in_pieces)
    return f"{state}, and so {headline}", [cure] if is_beyond_the_step else [cure, *help_]


def _model(rows: Rows) -> Iterator[str]:
    parts, training, room = rows.tensors, rows.scene.training, room_for_the_model(rows)
    weights, needs = parts.parameters + parts.buffers, rows.model_needs
    if rows.scene.activity is Activity.BUILDING or needs <= weights:
        yield "the model's weights do not fit"
        yield f"there is room for {size(room)}, and no batch size helps"
        yield "build or load it in half precision, quantise it, or spread it over more devices"
        return
    gradients, state = (
        max(parts.gradients, training.trained),
        max(parts.optimizer_state, training.state),
    )
    yield "the model, its gradients and the optimizer's state do not fit"
    yield (
        f"they need {size(needs)} ({size(weights)} of weights, {size(gradients)} of gradients, "
        f"{size(state)} for {training.optimizer or 'the optimizer'}), and there is room for "
        f"{size(room)}, a step's own tensors included; no batch size helps"
    )
    usable = (1 - LEEWAY) * room - rows.requested
    if needs <= room and rows.scene.activity is Activity.UPDATE and rows.device != HOST:
        yield "the update copies all gradients at once: pass fused=True to the optimizer"
    if state and needs - state <= usable:
        yield f"an optimizer with no such state (plain SGD, Adafactor) needs {size(needs - state)}"
    if (share := (usable - weights) / (needs - weights)) > 0:
        yield f"or freeze all but {min(share, 1 - LEEWAY):.0%} of the parameters"
    yield f"or shard it over {max(2, math.ceil(needs / max(1, usable)))} devices, with FSDP or ZeRO"


def _step(rows: Rows) -> Iterator[str]:
    scene, saved = rows.scene, rows.saved_for_backward
    if not (rows.is_in_a_step or rows.batch):
        yield "one statement needs more memory than is free"
        pieces = max(2, math.ceil(rows.step_needs / max(1, rows.room_for_a_step)))
        yield f"work in {pieces:,} or more pieces, or in a smaller type, and keep only the results"
        return
    yield "one step's activations do not fit"
    is_much_saved = explains(saved, rows.step + rows.requested)
    is_inference = scene.is_evaluating or not scene.training.trained
    if saved and is_inference and scene.activity is not Activity.BACKWARD:
        yield _NO_GRAD
    yield _smaller_batch(rows) + ", and accumulate gradients" * (
        not is_inference and rows.batch[:1] != (1,)
    )
    if is_much_saved and not is_inference:
        yield f"or checkpoint the model's blocks, to recompute most of the {size(saved)} saved"


def _smaller_batch(rows: Rows) -> str:
    if not rows.batch or rows.batch[0] <= 1:
        return "shorten or shrink the input" if rows.batch else "halve the batch size until it fits"
    fits = 2 ** max(0, math.floor(math.log2(rows.batch[0] * _share_that_fits(rows))))
    return f"lower the batch size from {rows.batch[0]:,} to {fits:,}"


def _batch(rows: Rows) -> Iterator[str]:
    batch, largest = rows.batch, rows.drawn.largest
    if not excess_of_the_batch(rows):
        yield f"this step needs more than any of the {rows.past.steps:,} before"
        yield "look for an input that is larger than the others: cap its size, or split it"
        yield from islice(_step(rows), 1, None)
        return
    yield "this batch is larger than any before"
    longer = [
        n for n, (now, then) in enumerate(zip_longest(batch, largest, fillvalue=0)) if now > then
    ]
    is_square = any(_goes_with_the_square(rows.requested, batch[n]) for n in longer)
    scale = _share_that_fits(rows) ** (1 / max(1 + is_square, len(longer)))
    fits = tuple(int(each * scale) if n in longer else each for n, each in enumerate(batch))
    shape = format_shape(max(fits, largest, key=math.prod))
    if longer == [0]:
        yield f"split it into batches like the others; about {shape} would fit"
    else:
        yield f"truncate or resize the samples, or batch them by size; about {shape} would fit"


def _goes_with_the_square(requested: int, length: int) -> bool:
    """As attention's scores do. Round lengths divide any size."""
    return requested > 0 and length // (length & -length) > RECENT and not requested % length**2


def _share_that_fits(rows: Rows) -> float:
    """Of this batch, if its cost is in proportion. One that is steeper leaves more room."""
    share = max(1, rows.room_for_a_step) / max(1, rows.step_needs)
    return min(share, 1 / 2) if rows.requested else 1 / 2


def _kept(rows: Rows) -> Iterator[str]:
    unnamed, largest = rows.unnamed_entry, max(rows.kept, key=lambda p: p[1], default=None)
    part = next((each for each in rows.kept if largest and explains(each[1], largest[1])), None)
    collector = rows.scene.statement.collector
    if rows.released:
        yield f"a result in the making, such as a comprehension's list, took {size(rows.released)}"
        yield _at(collector) + phrases.STREAM
    elif unnamed and not (part and part[1] > rows.unnamed):
        cause = unnamed.cause
        place = "where no variable of yours holds it" if cause.is_native else cause.place
        yield f"{size(cause.retained)} piled up {place}"
        if collector and cause.is_native and cause.phase is Phase.OUTSIDE:
            making = "a result in the making is in no variable yet; if that is the cause"
            yield f"{_at(collector)}{making}, {phrases.STREAM}"
        yield _at(cause.usage.location) + kinds.of(cause).remedy(cause)
    elif part and explains(part[1], rows.growth):
        yield from _kept_by(part, rows)
    else:
        yield f"{size(rows.growth)} piled up between steps, and no variable of yours holds it"
        yield 'look for a library\'s cache to clear, or go on past it with on_limit="restart"'


def _kept_by(part: Part, rows: Rows) -> Iterator[str]:
    (holding, held), entry = part, rows.entry_for(part[0])
    name, usage = _name(part), rows.scene.usages.get(holding.route, Usage())
    if entry and entry.cause.holder and len(entry.cause.largest.route) > len(holding.route):
        name = paths.readable(entry.cause.holder)  # the part of it that was seen to grow
    yield f"{name} holds {size(held)}" + ", which piled up" * rows.has_piled_up(holding)
    at = _at((entry.cause.usage.location if entry else None) or usage.location)
    if known := phrases.FOR_OWNER.get(holding.owner):
        yield known
    elif gathers_models(holding) and not entry:
        yield f"{at}keep each one's scores or checkpoint path, not its model or optimizer"
    elif explains(holding.graph_size, held):
        whole = f"{name} keeps autograd graphs: store value.detach(), or value.item()"
        yield at + (by_field.for_graphs(holding, usage) or whole)
        if rows.scene.is_evaluating or not rows.scene.training.trained:
            yield _NO_GRAD
    elif not holding.waits and (in_a_field := by_field.for_data(holding, usage)):
        yield at + in_a_field
    elif entry and not (entry.cause.phase is Phase.OUTSIDE and rows.device != HOST):
        yield at + kinds.of(entry.cause).remedy(entry.cause)
    elif holding.views:
        yield at + phrases.view_remedy(is_array=usage.has_only_arrays)
    elif rows.device != HOST:
        yield f"{at}keep {name} on the host with .cpu(), and move only what a step uses"
    else:
        yield at + phrases.STREAM


def _copy(rows: Rows) -> Iterator[str]:
    activity, elsewhere = rows.scene.activity, rows.device != HOST
    if original := copied(rows):
        name = _name(original)
        yield f"there is no room for a second copy of {name} ({size(original[1])})"
        if "dumps" in rows.scene.statement.reads:  # native code, so no frame shows a save
            yield "write straight to a file, with dump in place of dumps"
        elif original[0].entries:
            yield f"allocate the result once and fill it as you go, in place of {name}"
        else:
            yield f"change {name} in place, work on a piece at a time, or make it in its final type"
        return
    copies = [part for part in rows.copies if part[0].route[0].isidentifier()]
    if activity is Activity.COPYING:
        yield "there is no room for a second copy of the state"
        host = ", or copy each tensor with .to('cpu')" if elsewhere else ""
        yield f"write it to disk in place of copying it, as with torch.save(state, path){host}"
    elif activity is Activity.LOADING:
        yield "there is no room for what is being loaded"
        yield from _for_loading(rows)
    elif activity is Activity.SAVING:
        yield "there is no room for the copy that saving makes"
        yield "write straight to a file, not to a buffer, and save large parts one at a time"
    else:
        yield f"{_name(rows.copies[0])} holds a second copy of the model's state"
        copies = rows.copies
    for root, held in _by_variable(copies)[:TRUST]:
        if held >= LEEWAY * rows.tensors.parameters:
            yield f"del {root} once it has been used, to free {size(held)}; or keep it on disk"


def _for_loading(rows: Rows) -> Iterator[str]:
    weights = rows.tensors.parameters
    if rows.device != HOST:
        yield 'read it in pieces, or onto the host, as with torch.load(path, map_location="cpu")'
    elif rows.gauge and rows.gauge.limit.source == "rlimit":  # it counts what torch.load maps
        yield "read it in pieces, or in a smaller type"
    else:
        yield 'read it in pieces, or use torch.load(path, mmap=True) or np.load(mmap_mode="r")'
    if explains(weights, room_for_the_model(rows)):
        yield (
            f"if it is to replace the model's {size(weights)} of weights, hold them once: in "
            'torch, build under torch.device("meta"), and load_state_dict(state, assign=True)'
        )


def _by_variable(parts: list[Part]) -> list[tuple[str, int]]:
    sizes: dict[str, int] = {}
    for holding, held in parts:
        name = paths.plain(paths.variable(holding.route))
        sizes[name] = sizes.get(name, 0) + held
    return list(sizes.items())


def _others(rows: Rows) -> Iterator[str]:
    if rows.failure.shortage is Shortage.SHARED:
        yield "the workers' batches do not fit in shared memory"
        yield "enlarge /dev/shm (docker run --shm-size), or lower num_workers or prefetch_factor"
    elif rows.failure.shortage is Shortage.WORKER or explains(rows.workers, rows.others):
        yield (
            f"child processes hold {size(rows.workers)}"
            if rows.workers
            else "it took too much memory"
        )
        for worker in rows.past.workers[:1]:
            if worker.holder and explains(worker.holder_bytes, worker.bytes):
                yield (
                    f"each keeps its own {worker.holder} ({size(worker.holder_bytes)}): make that "
                    "once, as an array, before they start, or map it from a file"
                )
        for entry in rows.past.entries:
            if entry.is_leak and entry.cause.row is Row.WORKERS and entry.cause.pointer:
                yield _at(entry.cause.usage.location) + kinds.of(entry.cause).remedy(entry.cause)
        yield "use fewer workers, or none (num_workers=0)"
    else:
        yield f"other processes hold {size(rows.others)}"
        for pid, held in rows.card.others[:TRUST]:
            yield f"process {pid} holds {size(held)}"
        if rows.device == HOST:
            yield "end them, run fewer ranks on this machine, or ask for a higher limit"
        else:
            yield "end them or use another card; if they are ranks, give each its own device"


def _name(part: Part) -> str:
    return paths.plain(part[0].route)


def _at(location: str | None) -> str:
    return f"at {location}, " if location else ""


# The headline first, and then each line of help.
_ADVICE: dict[DeathCause, Callable[[Rows], Iterator[str]]] = {
    DeathCause.MODEL: _model,
    DeathCause.STEP: _step,
    DeathCause.BATCH: _batch,
    DeathCause.KEPT: _kept,
    DeathCause.COPY: _copy,
    DeathCause.OTHERS: _others,
}
