"""Walks that start from one object, and from nothing else that a test has lying around."""

import threading

from memguard.measure.source.locate import usage_search
from memguard.measure.walk.census import take_census
from memguard.measure.walk.heap_search import HeapSearch
from memguard.measure.walk.resolve import resolving
from memguard.measure.walk.roots import Subject
from memguard.records import Phase

MIB = 2**20


def census_of(held=None, *, model=None, optimizers=(), whole_heap=False, **options):
    """A census in which ``held`` is the root named ``held``."""
    subject = Subject(model, optimizers, data=[("held", held)])
    if whole_heap:
        search = HeapSearch()
        while not (census := search.walk(subject, threading.get_ident())).has_libraries:
            pass
        return census
    return take_census(subject, threading.get_ident(), **options)


def size_of(held, **options):
    holding = census_of(held, **options).holdings.get(("held",))
    return holding.size if holding else 0


def measure_in_every_way(held, *, model=None):
    """Both walks and both garbage scans, then the phase probe and line search for each holder."""
    census_of(held, model=model, whole_heap=True)
    census = census_of(held, model=model, garbage=True)
    with resolving(Subject(model, data=[("held", held)]), threading.get_ident()) as resolver:
        list(resolver.below([held, model], frozenset()))
        routes = [route for route in census.holdings if route[0] in ("held", "model")]
        for route in routes:
            resolver.level(route)
        for route in sorted(routes, key=len)[-3:]:
            usage_search(resolver, route, Phase.TRAIN)()
    return census
