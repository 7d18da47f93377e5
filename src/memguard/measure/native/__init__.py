"""Looking at growth that no Python object holds: for signs of known causes, and with memray."""
