"""Live objects in, plain records out."""
