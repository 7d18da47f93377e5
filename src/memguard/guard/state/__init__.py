"""What outlives a fit."""
