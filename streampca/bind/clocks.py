"""The time of an array's rows as its file has it: once for each step, and with any bounds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from streampca.bind.arrays import BoundArray
from streampca.bind.axes import flattened
from streampca.bind.row_table import RowTable
from streampca.bind.times import middles_of, the_time
from streampca.core.labels.labels import Labels


@dataclass(frozen=True)
class TimeAxis:
    """The times along one of an array's sample axes, or its scalar time.

    Each labels `inner` rows in turn, and the whole sequence does so `rounds` times.
    """

    stamps: Labels
    middles: Labels | None  # of their bounds
    inner: int = 1
    rounds: int = 1

    @classmethod
    def of(cls, bound: BoundArray) -> "TimeAxis | None":
        """Return the time of a bound array, unless it merely labels some other axis."""
        array, table = bound.array, bound.row_table
        if table.dimensions:
            axes = [(name,) for name in table.dimensions]
            own = [e for e in array.coordinates if e.dimensions == (e.name,) and (e.name,) in axes]
        else:
            own = [e for e in array.declared.scalar_times if e.name in table.own]
        if not (own := [each for each in own if each.dtype.kind == "M"]):
            return None
        stamps = the_time(own) or own[0]
        middles = middles_of(array, stamps.name)
        found = cls(flattened(stamps), middles and flattened(middles))
        if not table.grid:
            return found
        shape, at = table.grid.shape, table.dimensions.index(stamps.name)
        return replace(found, inner=math.prod(shape[at + 1 :]), rounds=math.prod(shape[:at]))

    def for_rows(self, times: Labels, table: RowTable) -> Labels:
        """Return the `stamps` or the `middles` of each of an opened table's rows."""
        spread = times.repeated(self.inner, self.rounds)
        return spread.at(table.kept) if table.kept else spread

    def kept(self, times: Labels, table: RowTable) -> Labels:
        """Return the `stamps` or the `middles` of the steps that an opened table has rows of."""
        if not table.kept or self.inner == self.rounds == 1:
            return times.at(table.kept) if table.kept else times
        is_kept = np.zeros(times.shape, bool)
        for rows in table.kept.blocks():
            is_kept[rows // self.inner % len(is_kept)] = True
        return times.at(Labels.of("step", np.flatnonzero(is_kept)))
