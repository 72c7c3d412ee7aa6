"""The interface of a reduction, and the handling of missing values that reductions share.

Every summing pass is a reduction: tiles go in, and a result that merges comes out. Most results
extend `Tally`, which counts the rows and applies `--missing`. A column that is missing in every row
is left out, whatever that option says.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Tile,
    TileSize,
    is_sparse,
    missing_value_error,
    rows_of,
    with_values,
)
from streampca.core.kernels.kernel import PanelMap
from streampca.options.table import Missing
from streampca.stored import StoredAs

Result = TypeVar("Result")

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Means:
    """Column means for imputation, each as a float64 and what rounding left over."""

    shift: Floats
    remainder: Floats


class Footprint(NamedTuple):
    """The memory that a reduction takes, in bytes."""

    result: int
    working: Mapping[str, int]  # held by each reducer besides its result, in named terms
    shared: int = 0  # the reduction's own arrays


@dataclass(frozen=True, eq=False)
class Reduction(ABC, Generic[Result]):
    """A picklable recipe for summing tiles, whose result is a dataclass of arrays and scalars."""

    tiles: TileSize

    result_type: ClassVar[type]

    @abstractmethod
    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Result]:
        """Allocate one thread's buffers, and return the function that sums a run of tiles.

        A `BadValueError` counts its row from the start of the tile that was taken last.
        """

    @staticmethod
    @abstractmethod
    def merge(first: Result, second: Result) -> Result:
        """Merge the results of two consecutive runs of rows. This may overwrite `second`.

        A `BadValueError` lies in the first row of either run, and its row is 0 for that of `first`.
        """

    @property
    def parameters(self) -> object:
        """Whatever decides the result besides the rows and the options, for cache keys."""
        return None

    @property
    def gap_fill(self) -> Means | None:
        """Means for imputation, which decide the result only where values are missing."""
        return None

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @property
    def gram_size(self) -> int:
        """Side of the Gram matrix that the reduction fills, or 0 if it fills none."""
        return 0

    @property
    def least_segment_rows(self) -> int:
        """Rows that a segment needs for its result to be cheap beside its sums."""
        return 0


def weighed(result: Result, factor: float) -> Result:
    """Return the result as if each row had `factor` times its weight, overwriting its arrays.

    A job that forgets uses this on the sums of older rows. The result's class lists in `_extensive`
    the attributes that grow with the weights, as against means and counts.
    """
    sums: Any = result
    changes = {}
    for name in sums._extensive:
        part = getattr(sums, name)
        if isinstance(part, np.ndarray):
            part *= factor
        else:
            changes[name] = weighed(part, factor) if is_dataclass(part) else part * factor
    return replace(sums, **changes)  # type: ignore[no-any-return]


class MissingValues:
    """The positions of the NaNs in one block."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.counts = np.zeros(block.shape[1], np.int64)  # in each column
        if is_sparse(block):
            self._found: Array = np.flatnonzero(np.isnan(block.data))
            self.counts += np.bincount(block.indices[self._found], minlength=block.shape[1])
        elif block.dtype.kind == "f":
            self._found = np.isnan(block)
            if self._found.any():  # the narrowest type that holds a count sums fastest
                kind = np.min_scalar_type(len(block))
                self.counts += self._found.view(np.uint8).sum(axis=0, dtype=kind)

    def rows_with_any(self, ignored: Mask) -> Mask:
        """Return a mask of the rows that have a NaN outside the `ignored` columns."""
        rows = np.zeros(self._block.shape[0], bool)
        if not self.counts[~ignored].any():
            return rows
        if not is_sparse(self._block):
            return (self._found & ~ignored).any(axis=1, out=rows)
        rows[rows_of(self._block, self._found[~ignored[self._block.indices[self._found]]])] = True
        return rows

    def refuse_any(self, ignored: Mask) -> None:
        """Raise `BadValueError` for the first NaN outside the `ignored` columns, if any."""
        rows = self.rows_with_any(ignored)
        if rows.any():
            row = int(rows.argmax())
            in_that_row = MissingValues(self._block[row : row + 1]).counts.astype(bool)
            raise missing_value_error(row, int((in_that_row & ~ignored).argmax()))

    def filled(self, fill: Floats | None = None) -> Block:
        """Return the block with each NaN replaced by its column's `fill`, or by zero.

        It is a copy, unless it has no NaN.
        """
        block = self._block
        if not self.counts.any():
            return block
        if not is_sparse(block):
            return np.where(self._found, 0 if fill is None else fill, block)
        values = block.data.copy()
        values[self._found] = 0 if fill is None else fill[block.indices[self._found]]
        return with_values(block, values)

    def refine(
        self,
        remainder: Floats,
        shifted: Array,
        columns: Array | None = None,
        rows: Array | None = None,
    ) -> None:
        """Give back what rounding took from each fill, once a shift has made room for it.

        `shifted` is the filled block, or those `columns` and `rows` of a sparse one. At an offset
        of 1e9, a mean in one float64 would cost the eigenvalues their last digits.
        """
        if not self.counts.any():
            return
        if rows is not None:
            MissingValues(self._block[rows]).refine(remainder, shifted, columns)
            return
        if columns is None:
            np.add(shifted, remainder, out=shifted, where=self._found)
            return
        found = self._found[np.isin(self._block.indices[self._found], columns)]
        own = self._block.indices[found]
        shifted[rows_of(self._block, found), np.searchsorted(columns, own)] += remainder[own]


def missing_value_bytes(tiles: TileSize) -> int:
    """Return the memory that handling the missing values of one tile takes.

    A dense value takes 18 bytes: two masks, a filled copy, and a copy of the rows that are kept. A
    stored value of a sparse tile takes 28, since indices go with it.
    """
    dense = 18 * tiles.rows * tiles.columns if tiles.dense else 0
    return dense + 28 * (tiles.sparse_values or 0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tally:
    """Counts of the rows and the missing values behind some sums."""

    count: Annotated[int, StoredAs("count")]  # rows summed
    weight: Annotated[float, StoredAs("weight")]  # of those rows
    gaps: Annotated[NDArray[np.int64], StoredAs("gaps")]  # in each column, dropped rows too
    dropped: Annotated[int, StoredAs("dropped")] = 0
    missing: Annotated[Missing, StoredAs("missing")] = "error"

    @staticmethod
    def blank(columns: int, missing: Missing) -> "Tally":
        return Tally(count=0, weight=0.0, gaps=np.zeros(columns, np.int64), missing=missing)

    @property
    def seen(self) -> int:
        return self.count + self.dropped

    @property
    def all_missing(self) -> Mask:
        """Whether each column is missing in every row seen."""
        all_missing: Mask = self.gaps == self.seen
        return all_missing

    @property
    def used(self) -> NDArray[np.intp]:
        """Positions of the columns that a model is made of."""
        return np.flatnonzero(
            self.gaps == 0 if self.missing == "drop-columns" else ~self.all_missing
        )


def pool_tallies(first: Tally, second: Tally) -> tuple[Tally, bool, bool]:
    """Return the tally of both, and for each of them whether its sums still count.

    Rows are dropped for NaNs outside the columns that are all missing so far. Where such a column
    has values elsewhere, every one of those rows was incomplete after all. So dropping takes no
    pass of its own.
    """
    first_counts, second_counts = bool(first.count), bool(second.count)
    if first.missing == "drop":
        all_missing = first.all_missing & second.all_missing
        first_counts &= np.array_equal(first.all_missing, all_missing)
        second_counts &= np.array_equal(second.all_missing, all_missing)
    elif first.missing == "error" and first_counts and second_counts:
        differing = first.all_missing != second.all_missing
        if differing.any():
            column = int(differing.argmax())
            raise missing_value_error(0 if first.all_missing[column] else first.count, column)
    count = (first.count if first_counts else 0) + (second.count if second_counts else 0)
    both = Tally(
        count=count,
        weight=(first.weight if first_counts else 0.0) + (second.weight if second_counts else 0.0),
        gaps=first.gaps + second.gaps,
        dropped=first.seen + second.seen - count,
        missing=first.missing,
    )
    return both, first_counts, second_counts


def tally_of(
    block: Block, gaps: MissingValues, missing: Missing, weights: Floats | None = None
) -> tuple[Tally, Array | None]:
    """Return the tally of one block, and the indices of its kept rows, or None if all are kept."""
    rows = block.shape[0]
    all_missing, kept = gaps.counts == rows, None
    if missing == "error":
        gaps.refuse_any(all_missing)
    elif missing == "drop" and (dropped := gaps.rows_with_any(all_missing)).any():
        kept = np.flatnonzero(~dropped)
    count = rows if kept is None else len(kept)
    weight = float(count if weights is None else (weights if kept is None else weights[kept]).sum())
    tally = Tally(
        count=count, weight=weight, gaps=gaps.counts, dropped=rows - count, missing=missing
    )
    return tally, kept
