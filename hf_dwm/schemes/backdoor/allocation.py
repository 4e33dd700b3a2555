"""How many carriers each mark gets, and from which classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from hf_dwm.errors import InputError
from hf_dwm.schemes.trigger_test.pool import MAX_TARGETS


@dataclass(frozen=True)
class Allocation:
    targets: tuple[int, ...]
    rows_per_mark: int
    marks_per_class: int  # The most marks that a draw can give to one class.

    @property
    def rows_per_class(self) -> int:
        return self.rows_per_mark * self.marks_per_class


@dataclass(frozen=True)
class AllocationRequest:
    mark_count: int
    rows_per_mark_options: range  # In order of preference.
    min_target_count: int

    def allocate_carriers(self, capacities: Mapping[int, int], limitation: str) -> Allocation:
        """Return the first option that fits, spread over as many classes as possible.

        Args:
            capacities: The number of carriers that each class can supply.
            limitation: For the error: what limits `capacities`, and the remedy.
        """
        labels = sorted(capacities, key=lambda label: -capacities[label])[:MAX_TARGETS]
        for rows_per_mark in self.rows_per_mark_options:
            for target_count in range(len(labels), self.min_target_count - 1, -1):
                marks_per_class = math.ceil(self.mark_count / target_count)
                if capacities[labels[target_count - 1]] >= rows_per_mark * marks_per_class:
                    targets = tuple(sorted(labels[:target_count]))
                    return Allocation(targets, rows_per_mark, marks_per_class)
        raise InputError(
            f"There are too few usable rows for {self.mark_count} marks of "
            f"{self.rows_per_mark_options[-1]} carrier(s) each. {limitation}"
        )
