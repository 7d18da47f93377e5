"""Which line stores into a holder, found by parsing the user's source files."""

from memguard.measure.source.search import Store, find_store

__all__ = ["Store", "find_store"]
