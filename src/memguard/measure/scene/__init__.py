"""Looking at a program that has run out of memory, or is about to."""
