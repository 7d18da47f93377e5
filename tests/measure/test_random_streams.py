from types import SimpleNamespace

import pytest

from memguard.measure import random_streams


def test_a_resume_on_fewer_cards_restores_those_that_are_there(monkeypatch):
    torch = pytest.importorskip("torch")
    cards = [None, None]

    def put_all(states):
        for index, state in enumerate(states):
            cards[index] = state

    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=cards.__len__,
        get_rng_state_all=cards.copy,
        set_rng_state_all=put_all,
    )
    monkeypatch.setattr(torch, "cuda", cuda)

    random_streams.restore({"cuda": ["a", "b", "c", "d"]})

    assert cards == ["a", "b"]
