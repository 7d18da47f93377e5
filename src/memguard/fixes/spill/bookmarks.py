"""How far spilling has got in a holder, so that a call need not read what the last one did."""

from __future__ import annotations

Marks = dict[int, int]  # by a container's id, the position from which to read it

LONG = 128  # entries; a shorter container is read whole in every pass


class Bookmarks:
    """A *pass* goes through the holder once, in as many slices as it takes.

    Most passes start where the last ended. But entries may grow inside, or shift, so now and then
    one starts over: after every pass while that finds something, and otherwise ever more rarely.
    """

    def __init__(self) -> None:
        self.marks: Marks = {}
        self._next: Marks = {}
        self._last_ends: Marks = {}
        self._is_starting_over = self._has_moved = self._has_put_off = False
        self._interval = self._passes_left = 2

    def note_slice(self, marks: Marks, *, moved: bool, put_off: bool) -> None:
        """``put_off`` says that a value was left for a reason that may pass."""
        self.marks = marks
        self._has_moved |= moved
        self._has_put_off |= put_off

    def end_pass(self) -> bool:
        """Returns whether another pass should follow at once."""
        if self._is_starting_over:
            self._interval = self._passes_left = 1 if self._has_moved else 2 * self._interval
            self._is_starting_over = False
        else:
            self._passes_left -= 1
            self._is_starting_over = self._passes_left <= 0
            # What was put off gets one more look.
            self._next = self._last_ends if self._has_put_off else self.marks
            self._last_ends = self.marks
        self.marks = {} if self._is_starting_over else self._next
        self._has_moved = self._has_put_off = False
        return self._is_starting_over
