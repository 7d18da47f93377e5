"""Looking inside a torch loader's worker processes, which are already running."""
