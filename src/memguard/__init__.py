"""Find and fix memory leaks in training runs."""
