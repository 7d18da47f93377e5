"""Healthy training programs, each a function of its callbacks and its number of epochs."""
