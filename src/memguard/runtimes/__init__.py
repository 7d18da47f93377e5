"""What each array library knows."""
