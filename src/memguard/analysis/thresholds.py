"""The thresholds of the analysis, all derived from two settings."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.units import KIB, MIB

SUSPICION = 2  # growing windows


@dataclass(frozen=True)
class Thresholds:
    patience: int = 5
    min_growth: int = 256 * KIB
    ignore: tuple[str, ...] = ()

    @property
    def named_floor(self) -> int:
        """Growth per window that counts, for a holder with a name."""
        return max(1, self.min_growth)

    @property
    def part_floor(self) -> int:
        """The same for one of many holders that may add up, such as a buffer in each layer."""
        return max(1, self.min_growth // 256)

    @property
    def unnamed_floor(self) -> int:
        """The same for the counters, which also see the libraries' own small change."""
        return max(128 * KIB, 3 * self.min_growth)

    @property
    def resident_floor(self) -> int:
        """The same for resident memory, which creeps by megabytes in healthy runs."""
        return max(8 * MIB, 32 * self.min_growth)

    @property
    def graph_floor(self) -> int:
        """The size from which graphs kept for an epoch are worth a warning."""
        return max(MIB, 16 * self.min_growth)

    @property
    def garbage_floor(self) -> int:
        return 2 * self.graph_floor

    @property
    def spike_floor(self) -> int:
        return 4 * self.graph_floor
