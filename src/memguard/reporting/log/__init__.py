"""Log files: one folder for each run, one JSON Lines file for each process."""
