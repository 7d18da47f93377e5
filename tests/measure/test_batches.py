"""The shapes that are remembered of batches."""

import random

import pytest

from memguard.measure.batches import BatchShapes

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_like_batches_give_the_history_of_each_one(seed):
    shapes, lengths = BatchShapes(), random.Random(seed).choices([3, 3, 3, 5, 9], k=30)
    for number, length in enumerate(lengths):
        shapes.note({"ids": torch.ones(2, length), "extra": [torch.ones(2), "text"]}, "train")
        for history, at in zip(shapes.histories, (number, number - 1), strict=True):
            if at > 0:
                assert history == ("ids", (2, lengths[at]), (2, max(lengths[:at])), at)
