"""The monitor: measure, analyse, fix, report."""
