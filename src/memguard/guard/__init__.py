"""The conductor: measure, analyse, fix, report."""
