"""The ways of looking closer."""
