"""The stretch of time that an input covers, by which repeats are found without the input."""

from typing import NamedTuple

import numpy as np

from streampca.core.labels.labels import Labels

PERIODS = "periods"  # the key of a model's periods, among its options

_MOST_UNEVEN = 0.15  # of a step, which allows for the lengths of months


class Period(NamedTuple):
    """The first and the last of some times, in microseconds from 1970. It is a stored format."""

    first: int
    last: int
    even_count: int  # the number of times if they go by even steps, and otherwise 0

    @classmethod
    def of(cls, labels: Labels) -> "Period | None":
        """Return the period of some times, or None if all are absent."""
        ends, steps, count, previous = [], [], 0, np.empty(0, np.int64)
        for block in labels.blocks():
            known = np.ma.compressed(block)
            ticks = known[~np.isnat(known)].astype("M8[us]").view(np.int64)
            if ticks.size:
                own = np.diff(ticks, prepend=previous)
                steps += [int(own.min()), int(own.max())] if own.size else []
                ends += [int(ticks.min()), int(ticks.max())]
                count, previous = count + len(ticks), ticks[-1:]
        is_even = not steps or max(steps) - min(steps) < _MOST_UNEVEN * abs(steps[0])
        return cls(min(ends), max(ends), count if is_even else 0) if count else None

    def overlaps(self, other: "Period") -> bool:
        return self.first <= other.last and other.first <= self.last

    def is_in_step_with(self, later: "Period") -> bool:
        """Tell whether a period that starts within this even one starts at one of its times."""
        if self.first == self.last:
            return True
        steps = (later.first - self.first) * (self.even_count - 1) / (self.last - self.first)
        return abs(steps - round(steps)) < _MOST_UNEVEN
