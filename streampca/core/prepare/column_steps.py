"""These steps learn from a survey of the columns. They run in the order of their definitions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.core.blocks import Block, is_sparse, with_columns
from streampca.core.prepare.standardizing import are_constant, degrees_of, scale_of
from streampca.core.prepare.step import ColumnStatistics, ColumnStep, Undoing
from streampca.core.reductions.gaps import Means
from streampca.options.table import Options
from streampca.stored import StoredAs


@dataclass(frozen=True, eq=False)
class CenterBy(ColumnStep):
    """This step subtracts each group's own column means, to give anomalies."""

    groups: Annotated[tuple[str, ...], StoredAs("groups")]
    # The means are (groups, columns), in two terms, and NaN where a group had no value.
    shifts: Annotated[Floats, StoredAs("shifts")]
    remainders: Annotated[Floats, StoredAs("remainders")]
    calendar: Annotated[str, StoredAs("calendar")] = ""  # where the groups depend on it

    option, stored_name = "center_by", "centring"
    undoing, dense_bytes = Undoing.EXACT, 8

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        return cls(found.groups, found.shifts, found.remainders, found.calendar)

    def apply(self, block: Block, groups: Array | None, absent: Array | None) -> Block:
        block -= self.shifts[groups]
        block -= self.remainders[groups]
        return block

    def undo(self, values: Floats, groups: Array | None) -> None:
        values += self.remainders[groups]
        values += self.shifts[groups]

    def statistics_after(self, found: ColumnStatistics) -> ColumnStatistics:
        zeros = np.broadcast_to(0.0, found.shifts.shape)
        means = Means(*np.zeros((2, len(found.squares))))
        return replace(found, shifts=zeros, remainders=zeros, means=means, taken_off=self.largest)

    @property
    def largest(self) -> Floats:
        """This is each column's largest mean, in magnitude, whose rounding the anomalies keep."""
        highest, lowest = np.fmax.reduce(self.shifts), np.fmin.reduce(self.shifts)
        return np.nan_to_num(np.maximum(highest, -lowest))  # type: ignore[no-any-return]

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return f"the means of {wording.count(len(self.groups), 'group')} subtracted"


@dataclass(frozen=True, eq=False)
class Clip(ColumnStep):
    """This step limits each value to some standard deviations from its column's mean.

    The limits are in the columns' own units, so that zeros between them can stay unstored.
    """

    low: Annotated[Floats, StoredAs("low")]
    high: Annotated[Floats, StoredAs("high")]
    # The columns are still divided by the spread that they had before, as in scanpy.
    scale: Annotated[Floats, StoredAs("scale")]

    option, stored_name = "clip", "clipping"
    keeps_sparse, undoing = True, Undoing.SKIPPED
    dense_bytes, sparse_bytes = 0, 24  # a sparse tile is built again

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        assert options.clip is not None
        squares, means = found.squares, found.means.shift
        if not options.center:
            squares, means = squares + found.weight * means**2, np.zeros(len(means))
        degrees = degrees_of(found.weight, options, found.rows_name)
        constant = are_constant(squares, found.weight, np.abs(means) + found.taken_off)
        scale = scale_of(squares, degrees, constant, options)
        return cls(means - options.clip * scale, means + options.clip * scale, scale)

    def apply(self, block: Block, groups: Array | None, absent: Array | None) -> Block:
        if not is_sparse(block):
            return np.clip(block, self.low, self.high, out=block, where=~np.isinf(block))
        data, columns = block.data, block.indices
        np.clip(data, self.low[columns], self.high[columns], out=data, where=~np.isinf(data))
        if not (moved := self._columns_whose_zeros_move).size:
            return block
        dense = block[:, moved].toarray()
        np.clip(dense, self.low[moved], self.high[moved], out=dense, where=dense == 0)
        return with_columns(block, moved, dense)

    def values_added(self, rows: int) -> int:
        return rows * len(self._columns_whose_zeros_move)

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return f"clipped at {recorded.get(self.option, 0):g}"

    @property
    def _columns_whose_zeros_move(self) -> Array:
        return np.flatnonzero((self.low > 0) | (self.high < 0))


@dataclass(frozen=True, eq=False)
class FillAbsent(ColumnStep):
    """This step puts the means in the columns that an input lacks, which are read as zeros.

    It follows the inputs rather than the model, and changes no value that is there. So it is no
    part of a model's id.
    """

    means: Floats

    option, stored_name = "absent_columns", "fill"
    keeps_sparse, undoing = True, Undoing.SKIPPED
    dense_bytes, sparse_bytes = 0, 24  # a sparse tile is built again

    @classmethod
    def is_wanted(cls, options: Options) -> bool:
        return options.absent_columns == "mean"

    @classmethod
    def learn(cls, found: ColumnStatistics, options: Options) -> Self:
        return cls(found.means.shift)

    def apply(self, block: Block, groups: Array | None, absent: Array | None) -> Block:
        if absent is None:
            return block
        if is_sparse(block):
            return with_columns(block, absent, self.means[absent])
        block[:, absent] = self.means[absent]
        return block

    def statistics_after(self, found: ColumnStatistics) -> ColumnStatistics:
        return found

    def describe(self, recorded: Mapping[str, Any]) -> str:
        return "absent columns filled with their means"
