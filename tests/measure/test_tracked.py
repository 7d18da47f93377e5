import gc

from memguard.measure.walk.tracked import list_instances


def test_instances_are_listed_however_far_a_collection_has_moved_them_from_the_end():
    class Old:
        pass

    old, newer = [Old(), Old()], [[n] for n in range(50_000)]
    gc.collect()
    assert sorted(map(id, list_instances([Old], 10))) == sorted(map(id, old))
    assert len(list_instances([Old], 1)) == 1 < len(newer)
