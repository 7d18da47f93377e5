"""Plants a leak of known size on each device of one framework, and prints what memguard made of it.

``memguard doctor`` runs a copy of this file as a program, since no walk looks into memguard itself.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import memguard
from memguard import runtimes
from memguard.measure.counters.reader import Counters, device_counters
from memguard.records import HOST
from memguard.records.observations import Reading
from memguard.records.redaction import HIDDEN, redact
from memguard.records.units import MIB, format_bytes

_SIZE = 16 * MIB  # a whole block of any allocator
_EPOCHS = 8
_RATE_ERROR, _TOTAL_ERROR = 0.02, 0.2


class Place(NamedTuple):
    device: str
    allocate: Callable[[], object]  # something that takes ``_SIZE`` there, and is written to
    about: str = ""
    is_pinned: bool = False


def _python() -> Iterator[Place]:
    yield Place(HOST, lambda: bytearray(b"x") * _SIZE)


def _torch() -> Iterator[Place]:
    import torch

    def on(device: str, size: int = _SIZE, **options: Any) -> Callable[[], object]:
        return lambda: torch.ones(size, dtype=torch.uint8, device=device, **options)

    yield Place(HOST, on(HOST))
    for kind in ("cuda", "xpu", "mps"):
        backend: Any = getattr(torch, kind, None)
        for index in range(backend.device_count() if backend else 0):
            name = backend.get_device_name(index) if hasattr(backend, "get_device_name") else ""
            yield Place(f"{kind}:{index}", on(f"{kind}:{index}"), name)
    if torch.cuda.is_initialized() and hasattr(torch._C, "_cuda_hostMemoryStats"):
        yield Place(HOST, on(HOST, _SIZE * 3 // 4, pin_memory=True), "pinned", is_pinned=True)


def _tensorflow() -> Iterator[Place]:
    import tensorflow as tf

    def on(device: str) -> Callable[[], object]:
        def allocate() -> object:
            with tf.device(device):
                return tf.ones(_SIZE // 4, tf.float32)

        return allocate

    yield Place(HOST, on("CPU:0"))
    for index, _ in enumerate(tf.config.list_logical_devices("GPU")):
        yield Place(f"gpu:{index}", on(f"GPU:{index}"))


def _jax() -> Iterator[Place]:
    import jax

    def on(device: Any) -> Callable[[], object]:
        def allocate() -> object:
            with jax.default_device(device):
                return jax.numpy.ones(_SIZE, "uint8").block_until_ready()

        return allocate

    for device in jax.local_devices():
        name = HOST if device.platform == "cpu" else f"{device.platform}:{device.id}"
        yield Place(name, on(device), "" if name == HOST else device.device_kind)


def _check(place: Place, number: int) -> Iterator[tuple[str, str]]:
    # The totals come first and alone, since watching takes some megabytes itself.
    counters, kept = Counters(None), [place.allocate()]
    before = counters.read(thorough=True, insist=True)
    kept += (place.allocate() for _ in range(_EPOCHS))
    after = counters.read(thorough=True, insist=True)
    mismatches = list(_of_totals(place, before, after))
    kept.clear()
    with memguard.watch({}, log_dir=f"logs{number}") as guard:  # a history for each folder
        for _ in guard.epochs(range(_EPOCHS)):
            kept.append(place.allocate())
            guard.step()
    mismatches += _of_finding(place, memguard.load_report(f"logs{number}"))
    yield from (("FAILED", mismatch) for mismatch in mismatches)
    if not mismatches:
        yield "ok", f"holder, rate and totals of {format_bytes(_SIZE)} per epoch"
    if place.device != HOST and place.device in after.memory:
        yield from _about_device(place.device, after)


def _of_finding(place: Place, report: memguard.Report) -> Iterator[str]:
    found = [(each.holder or each.kind, each.device) for each in report.findings]
    if found != [("kept", place.device)]:
        names = ", ".join(f"{name} on {device}" for name, device in found) or "nothing"
        yield f"the leak was planted in `kept` on {place.device}, and memguard found {names}"
    elif abs((rate := report.findings[0].growth_bytes) - _SIZE) > _RATE_ERROR * _SIZE:
        yield f"the rate is {format_bytes(_SIZE)}, and memguard found {format_bytes(rate)}"


def _of_totals(place: Place, before: Reading, after: Reading) -> Iterator[str]:
    device, planted = place.device, _EPOCHS * _SIZE
    if device not in before.memory or device not in after.memory:
        yield "its counters cannot be read"
        return
    gains = {"bytes in use": after.allocated(device) - before.allocated(device)}
    if device == HOST:
        gains["resident memory"] = after.charged(HOST) - before.charged(HOST)
    elif outside := before.cards[device].outside:
        gain = after.cards[device].outside - outside  # if the allocator's count is right, none
        gains["the driver's count, less the cache,"] = gains["bytes in use"] + gain
    if place.is_pinned:
        in_use = sum(runtime.pinned_memory().in_use for runtime in runtimes.loaded())
        gains["pinned memory"] = in_use - _SIZE
    for name, gain in gains.items():
        if abs(gain - planted) > _TOTAL_ERROR * planted:
            yield f"{format_bytes(planted)} was planted, and {name} rose by {format_bytes(gain)}"


def _about_device(device: str, reading: Reading) -> Iterator[tuple[str, str]]:
    limit, counters = reading.memory[device].limit, device_counters()[device]
    if limit:
        yield "limit", f"{format_bytes(limit.total)}, with {format_bytes(limit.headroom)} of room"
    else:
        yield "lacks", "a limit, so there is no forecast and no stop"
    if not any(gauge.name == f"{device} card" for gauge in reading.gauges):
        yield "lacks", "the driver's count, so other processes on it go unseen"
    elif outside := reading.cards[device].outside:
        yield "driver", f"{format_bytes(outside)} of this process are outside the allocator"
    else:
        yield "lacks", "the driver's count by process, so growth outside the allocator goes unseen"
    if counters.split is None:
        yield "lacks", "a count of split blocks, so a stop keeps a margin for them"


def main(framework: str) -> None:
    def tell(label: str, words: str, place: Place | None = None) -> None:
        where = f" on {place.device}" + f" ({place.about})" * bool(place.about) if place else ""
        print(json.dumps({"memguard": [label, f"{framework}{where}: {words}"]}), flush=True)

    def fail(error: Exception, place: Place | None = None) -> None:
        message = re.sub(r"\S*[/\\]\S*", HIDDEN, str(error).partition("\n")[0])  # paths name people
        tell("FAILED", f"{type(error).__name__}: {redact(message)}", place)

    places = {"python": _python, "torch": _torch, "tensorflow": _tensorflow, "jax": _jax}[framework]
    try:
        for number, place in enumerate(places()):
            try:
                for label, words in _check(place, number):
                    tell(label, words, place)
            except Exception as error:
                fail(error, place)
    except Exception as error:
        fail(error)


if __name__ == "__main__":
    main(sys.argv[1])
