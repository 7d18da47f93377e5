"""The part that runs in a worker, between two of its batches."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from types import FrameType

import psutil

from memguard.interpreter import signals
from memguard.interpreter.introspect import instance_dict, mro
from memguard.measure import user_code
from memguard.measure.counters.process import anonymous_rss
from memguard.measure.source.locate import usage_search
from memguard.measure.walk.census import take_census
from memguard.measure.walk.frame_locals import read_locals
from memguard.measure.walk.resolve import resolving
from memguard.measure.walk.roots import Subject
from memguard.records import Phase, paths
from memguard.records.observations import Holding
from memguard.records.paths import Route
from memguard.records.surveys import Survey, Variable

_DATASET = "dataset"
_SPAWNED_MAIN = "__mp_main__."
_MANY_OBJECTS = 1000


@dataclass
class _Baseline:
    """The worker as the first survey left it. Later surveys move its counters by their cost."""

    holdings: Mapping[Route, Holding]
    private: int
    resident: int
    cost: int = 0


_baselines: dict[int, _Baseline] = {}  # by pid, which a further fork changes


def answer(path: str, least_gain: int | None) -> None:
    """Write a survey into a file that the parent has made. No error may reach the worker's loop."""
    with signals.deferred():
        try:
            survey = _survey(least_gain)
        except Exception as error:
            survey = Survey(failure=type(error).__name__)
        with suppress(OSError), open(path, "r+", encoding="utf-8") as file:
            file.write(json.dumps(asdict(survey)))


def _survey(least_gain: int | None) -> Survey:
    private, resident = _memory()
    survey, baseline = Survey(), _baselines.get(os.getpid())
    if baseline is None:
        baseline = _baselines[os.getpid()] = _Baseline(_holdings(), private, resident)
        survey = Survey(largest=_largest(baseline.holdings))
    elif least_gain is None:
        survey = Survey(largest=_largest(_holdings()))
    else:
        allocated = resident - baseline.resident
        survey = Survey(allocated, max(0, private - baseline.private - max(0, allocated)))
        # Pages that were free at the fork are copied as they are filled, so either may be a leak.
        if survey.gain >= least_gain:
            survey = _with_variables(survey, baseline.holdings, _holdings())
    private_after, resident_after = _memory()
    baseline.private += private_after - private
    baseline.resident += resident_after - resident
    baseline.cost += max(0, private_after - private)
    return replace(survey, cost=baseline.cost)


def _memory() -> tuple[int, int]:
    """Private and resident bytes. A copied page adds only to the first."""
    process = psutil.Process()
    resident = anonymous_rss(process)
    try:
        return int(process.memory_full_info().uss), resident
    except psutil.AccessDenied:
        return resident, resident


def _subject() -> Subject:
    """All that the loader calls in a worker."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    loop = read_locals(frame) if frame else {}
    data = {
        _DATASET: sys.modules["torch.utils.data"].get_worker_info().dataset,
        "iter(dataset)": instance_dict(loop.get("fetcher")).get("dataset_iter"),
        "collate_fn": loop.get("collate_fn"),
        "worker_init_fn": loop.get("init_fn"),
    }
    return Subject(model=None, data=[edge for edge in data.items() if edge[1] is not None])


def _holdings() -> Mapping[Route, Holding]:
    return take_census(_subject(), threading.get_ident()).holdings


def _largest(holdings: Mapping[Route, Holding]) -> Variable | None:
    """Against nothing, what has gained most is the largest."""
    found = _most_grown({}, holdings)
    if found is None:
        return None
    # A dataset may be a list of its rows, and keep the bulk in an attribute.
    attributes = (
        h for route, h in holdings.items() if route[:-1] == found.route and route[-1][:1] == "."
    )
    largest = next((each for each in attributes if 2 * each.size > found.size), found)
    return Variable(paths.spell([largest.route]).removeprefix(_SPAWNED_MAIN), largest.size)


def _with_variables(
    survey: Survey, before: Mapping[Route, Holding], now: Mapping[Route, Holding]
) -> Survey:
    grown = _most_grown(before, now)
    inherited = _most_objects(before, now) if survey.copied > survey.allocated else None
    return replace(
        survey,
        grown=_variable(grown, before) if grown else None,
        inherited=_variable(inherited, before) if inherited else None,
    )


def _most_grown(before: Mapping[Route, Holding], now: Mapping[Route, Holding]) -> Holding | None:
    """From the root that has gained most, down to the first container that has gained entries."""
    found: Holding | None = None
    while below := [h for route, h in now.items() if route[:-1] == (found.route if found else ())]:
        best = max(below, key=lambda holding: _gain(holding, before))
        if _gain(best, before) <= (_gain(found, before) / (len(below) + 1) if found else 0):
            break
        found, earlier = best, before.get(best.route)
        if found.entries > (earlier.entries if earlier else 0):
            return found
    while found and found.route[-1] == paths.ANY_ITEM:  # a list of fixed length that fills in
        found = now[found.route[:-1]]
    return found


def _gain(holding: Holding, before: Mapping[Route, Holding]) -> int:
    return holding.size - (before[holding.route].size if holding.route in before else 0)


def _most_objects(before: Mapping[Route, Holding], now: Mapping[Route, Holding]) -> Holding | None:
    """Of the containers that the dataset holds or names. Reading an object writes to its page."""
    named = {_DATASET, *_names_in_dataset()}
    containers = [
        holding
        for route, holding in now.items()
        if holding.entries >= _MANY_OBJECTS
        and route[-1] != paths.ANY_ITEM
        and route[0].rpartition(".")[2] in named
        and 2 * _gain(holding, before) < holding.size
    ]
    return max(containers, key=lambda holding: holding.entries, default=None)


def _names_in_dataset() -> Iterable[str]:
    classes = filter(user_code.is_user_class, mro(type(_subject().data[0][1])))
    methods = chain.from_iterable(map(user_code.methods, classes))
    return [name for method in methods for name in method.__code__.co_names]


def _variable(holding: Holding, before: Mapping[Route, Holding]) -> Variable:
    earlier = before.get(holding.route, Holding(holding.route, 0))
    with resolving(_subject(), threading.get_ident(), "source") as resolver:
        search = usage_search(resolver, holding.route, Phase.TRAIN)
    usage = search()
    return Variable(
        paths.spell([holding.route]).removeprefix(_SPAWNED_MAIN),
        holding.size,
        holding.size - earlier.size,
        holding.entries > earlier.entries,
        holding.units > earlier.units and not holding.sized,
        holding.indices is not None,
        holding.capacity,
        usage.location,
        usage.function,
    )
