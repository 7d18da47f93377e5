"""Asking a worker does no harm, whatever state it is in."""

import multiprocessing
import os
import sys
import tempfile
import time

import pytest

import memguard
from memguard.analysis.kinds import worker_advice
from memguard.guard.probes import inside_workers
from memguard.measure.counters.reader import Counters
from memguard.measure.workers import inside
from memguard.measure.workers.visits import Visit, loader_workers
from memguard.records.surveys import Survey, Variable

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def loader(dataset=range(12), **options):
    options |= {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    return torch.utils.data.DataLoader(dataset, **options)


def workers_of(batches):
    return [worker for worker in loader_workers() if worker.pid == batches._workers[0].pid]


def test_a_busy_worker_is_not_waited_for_and_answers_later(tmp_path):
    release = multiprocessing.get_context("fork").Event()
    batches = iter(loader(worker_init_fn=lambda _: release.wait(60)))
    (worker,) = workers_of(batches)
    visit = Visit(worker, MIB)
    assert visit.survey() is None
    release.set()
    assert list(batches) == list(range(12))
    assert visit.survey().failure == ""
    del visit
    assert not list(tmp_path.glob("memguard*"))


def test_each_who_asks_is_told_the_largest_variable():
    batches = iter(torch.utils.data.DataLoader(torch.ones(MIB), num_workers=1))
    (worker,) = workers_of(batches)
    for _ in range(2):
        visit = Visit(worker)
        while (survey := visit.survey()) is None:
            next(batches)
        assert survey.largest.path == "dataset"


def test_an_error_in_the_survey_does_not_reach_the_worker(monkeypatch):
    monkeypatch.setattr(inside, "take_census", lambda *_: 1 / 0)
    batches = iter(loader())
    visit = Visit(*workers_of(batches), MIB)
    assert list(batches) == list(range(12))
    assert visit.survey().failure == "ZeroDivisionError"


def test_a_worker_that_cannot_import_memguard_goes_on():
    batches = iter(loader(worker_init_fn=lambda _: sys.modules.update({inside.__name__: None})))
    visit = Visit(*workers_of(batches), MIB)
    assert list(batches) == list(range(12))
    assert visit.survey() is None


def test_a_loader_that_has_ended_can_still_be_asked():
    batches = iter(loader())
    (worker,) = workers_of(batches)
    list(batches)
    assert Visit(worker, MIB).survey() is None


def test_a_loader_with_a_tight_timeout_is_left_alone():
    assert workers_of(iter(loader(timeout=5))) == []


def test_a_healthy_run_asks_nothing(monkeypatch):
    searches = []
    monkeypatch.setattr(inside_workers, "loader_workers", lambda: searches.append(1) or [])
    batches = loader()
    with memguard.watch(torch.nn.Linear(1, 1), log_dir=None) as guard:
        for _ in guard.epochs(range(7)):
            for _ in batches:
                guard.step()
    assert (searches, guard.report.findings) == ([], [])


def test_pages_that_a_walk_copies_are_discounted_for_as_long_as_their_child_lives():
    counters, shared = Counters(None), bytearray(b"a" * 64 * MIB)
    for _ in range(2):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        try:
            with counters.discounting_copies():
                shared[::4096] = b"b" * (len(shared) // 4096)
            assert 0 <= counters.read_workers() < 32 * MIB
        finally:
            child.kill()
            child.join()


def test_children_that_pile_up_are_counted():
    context, children = multiprocessing.get_context("fork"), []

    def idle(ready):
        _held = os.urandom(8 * MIB)
        ready.set()
        time.sleep(60)

    try:
        with memguard.watch(torch.nn.Linear(1, 1), log_dir=None) as guard:
            for _ in guard.epochs(range(8)):
                ready = context.Event()
                children.append(context.Process(target=idle, args=(ready,)))
                children[-1].start()
                assert ready.wait(30)
    finally:
        for child in children:
            child.kill()
            child.join()
    (finding,) = guard.report.findings
    assert "number has gone from" in finding.evidence
    assert "join" in finding.help


@pytest.mark.parametrize(
    ("survey", "holder"),
    [
        (Survey(allocated=8 * MIB, grown=Variable("log", 9000, 9000, gains_entries=True)), None),
        (Survey(allocated=8 * MIB, grown=Variable("files", 900, 900, gains_opaque=True)), "files"),
        (Survey(copied=80 * MIB, inherited=Variable("labels", MIB)), None),
        (Survey(copied=8 * MIB, grown=Variable("cache", 8 * MIB, 8 * MIB)), "cache"),
    ],
)
def test_a_variable_is_named_only_if_it_can_account_for_the_growth(survey, holder):
    pointer = worker_advice.pointer_for(survey)
    assert (pointer and pointer.holder) == holder
