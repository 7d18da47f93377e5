"""Findings in; text, log files and HTML out."""
