"""Which line stores into a holder, found by parsing the user's source files."""
