"""A block is some rows, dense or sparse. This module does the few things that apply to both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.arrays import Array, Floats, carve, check_matrix
from streampca.errors import BadValueError, InputError

# A block is a dense array, or a `csr_array` of float64 with sorted indices and no duplicates.
Block = Any

ABSENT = -1  # stands for the place of a column that an input lacks


def is_sparse(block: Any) -> bool:
    return hasattr(block, "nnz")


def are_small_integers(dtype: np.dtype[Any]) -> bool:
    """Tell whether `dtype` is boolean, or an integer of at most 16 bits."""
    return dtype.kind in "biu" and dtype.itemsize <= 2


def canonical(matrix: Any, name: str, *, copy: bool) -> Block:
    """Convert any SciPy sparse matrix to a `Block`.

    Without `copy`, the matrix's own arrays may be reordered in place.
    """
    from scipy.sparse import csr_array

    check_matrix(matrix.shape, matrix.dtype, name)
    if getattr(matrix, "format", None) == "coo":  # or duplicates would be summed in its own type
        matrix = type(matrix)((matrix.data.astype(np.float64), matrix.coords), shape=matrix.shape)
    block = csr_array(matrix, dtype=np.float64, copy=copy)
    # SciPy's routines trust the indices, and would read and write out of bounds.
    if block.nnz and not 0 <= block.indices.min() <= block.indices.max() < block.shape[1]:
        raise index_error(name, block.shape[1])
    block.sum_duplicates()
    return block


def index_error(name: str, length: int) -> InputError:
    """Return the error for a sparse matrix whose indices fall outside an axis of `length`."""
    return InputError(
        f"{name} has `indices` outside 0 to {length - 1:,}, so it is damaged. Write it again."
    )


def with_values(block: Block, values: Floats) -> Block:
    """Return a sparse block that shares the indices of `block`, but stores `values`."""
    return type(block)((values, block.indices, block.indptr), shape=block.shape)


def for_each_value(block: Block, for_each_row: Array) -> Array:
    """Spread one number for each row so that it broadcasts over the values that `block` stores."""
    if is_sparse(block):
        return np.repeat(for_each_row, np.diff(block.indptr))
    return for_each_row[:, None]


def with_rows_scaled(block: Block, factors: Floats) -> Block:
    """Return a sparse block with each row multiplied by its factor."""
    return with_values(block, block.data * for_each_value(block, factors))


def weighted_sums(block: Block, weights: Floats) -> Floats:
    """Return `weights @ block` for a sparse block, with the same bits on every CPU.

    SciPy fuses its multiply-adds on some and not on others, which matters unless a factor is 1.
    """
    if not (weights == 1).all():
        block = with_rows_scaled(block, weights)
    return np.ones(len(weights)) @ block  # type: ignore[no-any-return]


def take_columns(block: Block, take: Array) -> Block:
    """Copy the columns `take` in that order, with zeros for any that is `ABSENT`."""
    if not is_sparse(block):
        taken = block[:, take]
        taken[:, take == ABSENT] = 0
        return taken
    rows, columns = block.shape
    with_blank = type(block)((block.data, block.indices, block.indptr), shape=(rows, columns + 1))
    taken = with_blank[:, np.where(take == ABSENT, columns, take).astype(block.indices.dtype)]
    taken.sort_indices()
    return taken


def with_columns(block: Block, columns: Array, values: Floats) -> Block:
    """Return a copy of a sparse block in which `columns` hold the dense `values`."""
    others = with_values(block, np.where(np.isin(block.indices, columns), 0, block.data))
    new = type(block)(np.broadcast_to(values, (block.shape[0], len(columns))))
    places = columns.astype(new.indices.dtype)[new.indices]
    return others + type(block)((new.data, places, new.indptr), shape=block.shape)


def rows_of(block: Block, positions: Array) -> Array:
    """Return the row of each of these positions among a sparse block's stored values."""
    return np.searchsorted(block.indptr, positions, side="right") - 1


@dataclass(frozen=True)
class Split:
    """A split is a sparse block whose fuller columns have been taken out as a dense array.

    A column that is at least half zeros has a mean no larger than its spread, so its raw sums
    lose at most a bit to cancellation. The others have to be shifted, which makes them dense.
    """

    sparse: Block  # as wide as the block, with nothing in `dense_columns`
    dense_columns: Array
    dense: Floats  # the caller may change it

    @classmethod
    def of(cls, block: Block, scratch: Floats, fullest: float) -> "Split":
        """Move the columns that store over the share `fullest` of their rows into `scratch`."""
        rows, columns = block.shape
        is_dense = np.bincount(block.indices, minlength=columns) > fullest * rows
        dense_columns = np.flatnonzero(is_dense)
        dense = carve(scratch, (rows, dense_columns.size), np.float64)
        if not dense_columns.size:
            return cls(block, dense_columns, dense)
        block[:, dense_columns].toarray(out=dense)
        others = np.flatnonzero(~is_dense).astype(block.indices.dtype)
        rest = block[:, others]
        spread_out = rest.data, others[rest.indices], rest.indptr
        return cls(type(block)(spread_out, shape=block.shape), dense_columns, dense)


@dataclass(frozen=True, eq=False)
class Tile:
    """A tile is a block of rows as it enters the arithmetic, with what is known of each."""

    values: Block
    weights: Floats | None = None  # all positive
    row_info: Array | None = None  # a record for each row, as in `core.row_info`
    kept: Array | None = None  # which of the rows that were read these are, unless they all are
    first_row: int = 0  # the place in the pass of the first row that was read
    measures: Floats | None = None  # that the last row step took of the rows, such as their totals

    def part(self, rows: slice) -> "Tile":
        """Return some rows of a long tile, which holds nothing but values."""
        if rows.stop - rows.start == self.values.shape[0]:
            return self
        return Tile(self.values[rows], first_row=self.first_row + rows.start)

    def placed(self, error: BadValueError) -> BadValueError:
        """Return `error` with its row counted from the start of the pass, not within `values`."""
        return error.among(self.kept).moved(self.first_row)


@dataclass(frozen=True)
class TileSize:
    """This describes the largest tile that a pass will meet, from which its buffers are sized."""

    rows: int
    columns: int
    dense: bool = True  # whether any tile is dense
    sparse_values: int | None = None  # the most that one tile stores, if any is sparse
    small_integers: bool = False  # whether any tile holds small integers
    itemsize: int = 8  # of the longest type that a dense tile holds
    parts: int = 1  # a long tile goes to the kernel whole, and is otherwise taken a part at a time

    @property
    def part(self) -> "TileSize":
        """This is the size of the most that may be copied at once."""
        return replace(self, rows=self.rows // self.parts, parts=1)

    def dense_part(self, fullest: float) -> int:
        """Return the most values in the dense part of a sparse tile, as `Split.of` makes it."""
        if self.sparse_values is None:
            return 0
        return min(self.rows * self.columns, int(self.sparse_values / fullest) + 1)

    def dense_values(self) -> int:
        """Return the most values in a dense tile, or in a sparse one's columns over half full."""
        return self.rows * self.columns if self.dense else self.dense_part(0.5)

    @property
    def split_bytes(self) -> int:
        """This is the memory that splitting a sparse tile takes, besides the dense part.

        It allows 32 bytes for each stored value, for a copy and an index by column, and 64 for each
        column's counts and indices.
        """
        return 0 if self.sparse_values is None else 32 * self.sparse_values + 64 * self.columns
