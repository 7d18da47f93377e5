"""Log files: one folder for each run, one JSON Lines file for each process."""

from memguard.reporting.logreader import load_report, read_run
from memguard.reporting.logwriter import LogWriter

__all__ = ["LogWriter", "load_report", "read_run"]
