"""A ``memory_limit`` for tests."""

import psutil

from memguard.measure.counters.process import anonymous_rss


def limit_above_now(room):
    return anonymous_rss(psutil.Process()) + room
