"""Cheap totals, and the limits on them."""
