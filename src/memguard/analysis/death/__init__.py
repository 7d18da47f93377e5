"""A death by memory: the ledger at that moment, the row that did not fit, and what to change."""
