"""Arrays, and the blocks and tiles of rows that passes work on.

In order: allocation that the plan can predict, checks of a caller's array, operations that serve
dense and sparse blocks alike, tiles, and the errors that name a bad value in a block.
"""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import scipy
from numpy.typing import DTypeLike, NDArray

from streampca import wording
from streampca.errors import BadValueError, InputError

Array = NDArray[Any]
Floats = NDArray[np.float64]
Order = Literal["C", "F"]

_SMALLEST_MAPPED_BYTES = 1 << 17

_SHORT_FLOATS = ("bfloat16", "float8")

# A block is a dense array, or a `csr_array` of float64 with sorted indices and no duplicates.
Block = Any

ABSENT = -1  # stands for the position of a column that an input lacks

# A row that `--row-mask` leaves out has the weight NaN.
ROW_INFO = np.dtype([("weight", "<f8"), ("group", "<i4")])
BASELINE = "baseline"  # a further field: whether the row is in `--baseline`

_MISSING_CHOICES = "drop, drop-columns, mean or em"
_IS_MISSING = "is missing (NaN, empty or a fill value"
_VALUES_SEARCHED_AT_ONCE = 1 << 15  # the plan has no room for a copy of a long tile


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64, order: Order = "C") -> Array:
    """Allocate like `np.zeros`, but return the memory to the system once the array is dropped.

    malloc keeps freed blocks of up to 32 MiB for each thread, so with `np.zeros` the buffers of
    pass 1 would still be resident during the solve.
    """
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes < _SMALLEST_MAPPED_BYTES:
        return np.zeros(shape, dtype, order)
    pages = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only a hint, and only on Linux
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape, order=order)


def accumulator(shape: tuple[int, ...]) -> Floats:
    """Allocate float64 `zeros` that are to be added to.

    A new page that is read before it is written faults twice, and the second fault interrupts
    every other thread. So the zeros are written first.
    """
    array = zeros(shape)
    array[...] = 0
    return array


def carve(buffer: Array, shape: tuple[int, ...], dtype: DTypeLike, order: Order = "C") -> Array:
    """View the start of a flat `buffer` as a contiguous array."""
    return np.ndarray(shape, dtype, buffer, order=order)


class Reusable:
    """One thread's buffer, which grows to the largest array that is asked of it."""

    def __init__(self) -> None:
        self._buffer = zeros((0,))

    def array(self, shape: tuple[int, ...], dtype: DTypeLike, order: Order = "C") -> Array:
        """Return an array of items no longer than float64, which the next call overwrites."""
        if self._buffer.size < math.prod(shape):
            del self._buffer  # before the next is made
            self._buffer = zeros((math.prod(shape),))
        return carve(self._buffer, shape, dtype, order)


def order_of(block: Array) -> Order:
    """Return the memory order that copies `block` without transposing it."""
    rows, columns = block.shape
    return "F" if min(rows, columns) > 1 and abs(block.strides[0]) < abs(block.strides[1]) else "C"


def is_dask_array(values: object) -> bool:
    """Tell whether `values` is a Dask array, without importing Dask."""
    return type(values).__module__.startswith("dask.array") and hasattr(values, "map_blocks")


def check_numbers(shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> None:
    """Refuse anything but real numbers or booleans, along at least two axes."""
    if dtype.kind not in "biuf":
        raise InputError(
            f"{name} holds {dtype} values, not real numbers. Give an array of floats, integers "
            "or booleans."
        )
    if len(shape) < 2:
        raise _not_a_matrix(shape, name)


def check_matrix(shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> None:
    """Refuse anything but a 2-D array of real numbers or booleans with at least one column."""
    check_numbers(shape, dtype, name)
    if len(shape) != 2:
        raise _not_a_matrix(shape, name)
    if shape[1] == 0:
        raise InputError(f"{name} has no columns. Give an array with at least one.")


def _not_a_matrix(shape: tuple[int, ...], name: str) -> InputError:
    return InputError(
        f"{name} has {wording.count(len(shape), 'dimension')} ({wording.shape(shape)}). "
        "Give a 2-D array, with one sample a row."
    )


def as_matrix(values: Any, name: str = "The array") -> Array:
    """Return `values` as a plain 2-D array, with NaN for masked values.

    It is copied only where that cannot be avoided. Sparse and packed arrays are refused.
    """
    if hasattr(values, "nnz"):
        raise InputError(f"{name} is sparse. Give dense blocks, or sparse matrices in a list.")
    attributes = getattr(values, "attrs", {})
    for key in ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"):
        if key in attributes and str(np.ravel(attributes[key])[0]) != "nan":
            raise InputError(
                f"{name} has the attribute {key}, so its stored values are not its data. Give it "
                "to streampca.fit or streampca.transform, which decode it."
            )
    try:
        if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
            values = np.ma.stack(values)
        matrix = np.asarray(readable(values))
    except ValueError as error:
        raise InputError(f"{name} is not rectangular. Give rows of one length.") from error
    check_matrix(matrix.shape, matrix.dtype, name)
    if isinstance(values, np.ma.MaskedArray) and np.any(values.mask):
        return np.where(values.mask, np.nan, matrix)
    return matrix


@dataclass(frozen=True)
class _TensorSlices:
    """View of a tensor that converts each slice to NumPy, so that no copy holds it all."""

    tensor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        empty: np.ndarray[Any, np.dtype[Any]] = self[(slice(0),) * len(self.shape)]
        return empty.dtype

    def __getitem__(self, key: Any) -> np.ndarray[Any, Any]:
        part = self.tensor[key]
        if not _is_torch(part):
            return np.asarray(part).astype(np.float32)
        return np.asarray((part.float() if _is_short(part) else part).cpu())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return self[...]


def readable(values: Any) -> Any:
    """Make a tensor sliceable into NumPy arrays, and return anything else as it is.

    NumPy cannot take a tensor that has a gradient or is on a GPU, nor compute in bfloat16 or
    float8.
    """
    if _is_torch(values):
        values = values.detach()
        is_plain = values.device.type == "cpu" and not _is_short(values)
        return values.numpy() if is_plain else _TensorSlices(values)
    if not _is_short(values):
        return values
    is_lazy_or_labelled = hasattr(values, "map_blocks")
    return values.astype(np.float32) if is_lazy_or_labelled else _TensorSlices(values)


def _is_torch(values: Any) -> bool:
    return hasattr(type(values), "detach") and hasattr(type(values), "cpu")


def _is_short(values: Any) -> bool:
    kind = getattr(values, "dtype", None)
    is_usual = kind is None or (isinstance(kind, np.dtype) and kind.isbuiltin == 1)
    return not is_usual and any(each in str(kind) for each in _SHORT_FLOATS)


def is_sparse(block: Any) -> bool:
    return hasattr(block, "nnz")


def are_small_integers(dtype: np.dtype[Any]) -> bool:
    """Tell whether `dtype` is boolean, or an integer of at most 16 bits."""
    return dtype.kind in "biu" and dtype.itemsize <= 2


def canonical(matrix: Any, name: str, *, copy: bool) -> Block:
    """Convert any SciPy sparse matrix to a `Block`.

    Without `copy`, the matrix's own arrays may be reordered in place.
    """
    check_matrix(matrix.shape, matrix.dtype, name)
    if getattr(matrix, "format", None) == "coo":  # or duplicates would be summed in its own type
        matrix = type(matrix)((matrix.data.astype(np.float64), matrix.coords), shape=matrix.shape)
    block = scipy.sparse.csr_array(matrix, dtype=np.float64, copy=copy)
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


def as_dense(block: Block) -> Array:
    """Return a block as a NumPy array, which is a copy only if it is sparse."""
    return block.toarray() if is_sparse(block) else block  # type: ignore[no-any-return]


@np.errstate(all="ignore")
def is_total(last: Array, sums: Array) -> bool:
    """Tell whether the last row is the total of the others. `sums` include that row.

    Most columns must agree, and only roughly, since a spreadsheet may round its totals and leave
    some out.
    """
    given = np.isfinite(last) & (last != 0)
    agree = np.isclose(2 * last[given], sums[given], rtol=1e-3, atol=0)
    return bool(2 * agree.sum() > len(last))


def with_values(block: Block, values: Floats) -> Block:
    """Return a sparse block that shares the indices of `block`, but stores `values`."""
    return type(block)((values, block.indices, block.indptr), shape=block.shape)


def for_each_value(block: Block, for_each_row: Array) -> Array:
    """Repeat one number for each row, once for each value that the sparse `block` stores in it."""
    return np.repeat(for_each_row, np.diff(block.indptr))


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
    positions = columns.astype(new.indices.dtype)[new.indices]
    return others + type(block)((new.data, positions, new.indptr), shape=block.shape)


def rows_of(block: Block, positions: Array) -> Array:
    """Return the row of each of these positions among a sparse block's stored values."""
    return np.searchsorted(block.indptr, positions, side="right") - 1


@dataclass(frozen=True)
class Split:
    """A sparse block whose fuller columns have been taken out as a dense array.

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
    """A block of rows as it enters the arithmetic, with what is known of each row."""

    values: Block
    weights: Floats | None = None  # all positive
    row_info: Array | None = None  # a record for each row, of `row_info_type`
    kept: Array | None = None  # which of the rows that were read these are, unless they all are
    first_row: int = 0  # the position in the pass of the first row that was read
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
    """Size of the largest tile that a pass will meet, from which its buffers are sized."""

    rows: int
    columns: int
    dense: bool = True  # whether any tile is dense
    sparse_values: int | None = None  # the most that one tile stores, if any is sparse
    small_integers: bool = False  # whether any tile holds small integers
    itemsize: int = 8  # of the longest type that a dense tile holds
    parts: int = 1  # a long tile goes to the kernel whole, and is otherwise taken a part at a time

    @property
    def part(self) -> "TileSize":
        """Size of the most that may be copied at once."""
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
        """Memory that splitting a sparse tile takes, besides the dense part.

        It allows 32 bytes for each stored value, for a copy and an index by column, and 64 for each
        column's counts and indices.
        """
        return 0 if self.sparse_values is None else 32 * self.sparse_values + 64 * self.columns


def row_info_type(covariates: int, has_batches: bool, has_baseline: bool) -> np.dtype[Any]:
    """Return `ROW_INFO`, with any fields for a regression, batches and a baseline."""
    own: list[Any] = [("covariates", "<f8", (covariates,))] if covariates else []
    own += [("batch", "<i4")] * has_batches + [(BASELINE, "?")] * has_baseline
    return np.dtype([*ROW_INFO.descr, *own])


@dataclass(frozen=True, eq=False)
class Picking:
    """The way to get the job's columns from those that were read of one input."""

    take: Array | None = None  # the columns to keep, if more were read to measure whole rows
    places: Array | None = None  # of those, in the input
    absent: Array | None = None  # the job's columns that this input lacks


@dataclass(frozen=True, eq=False)
class RawBlock:
    """Rows as they were read, with their weights and groups, before masking and any step."""

    values: Block
    picking: Picking = Picking()
    row_info: Array | None = None  # a `ROW_INFO` for each row

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape  # type: ignore[no-any-return]

    def __getitem__(self, rows: slice | Array) -> "RawBlock":
        row_info = None if self.row_info is None else self.row_info[rows]
        return replace(self, values=self.values[rows], row_info=row_info)

    def unmasked(self, first_row: int) -> Tile:
        """Return the rows of positive weight as a tile that no step has changed yet."""
        if self.row_info is None:
            return Tile(self.values, first_row=first_row)
        counts = self.row_info["weight"] > 0
        kept = None if counts.all() else np.flatnonzero(counts)
        values = self.values if kept is None else self.values[kept]
        own = self.row_info if kept is None else self.row_info.take(kept)
        weights = own["weight"].copy()
        return Tile(values, None if (weights == 1).all() else weights, own, kept, first_row)


def missing_value_error(row: int, column: int, choices: str = _MISSING_CHOICES) -> BadValueError:
    """Return the error for a missing value, which offers `choices` for `--missing`."""
    return BadValueError(
        row, column, f"{_IS_MISSING}). Choose what to do with gaps: --missing {choices}."
    )


def with_markers(error: BadValueError, markers: str) -> BadValueError:
    """Add to the error for a missing value which stored values of its input stand for one."""
    if markers:
        error.reword(
            lambda cause: cause.replace(f"{_IS_MISSING})", f"{_IS_MISSING}: here {markers})")
        )
    return error


def worst_value(
    block: Block, ignored: Array | None = None, choices: str = _MISSING_CHOICES
) -> BadValueError:
    """Return the error that explains a non-finite result from `block`.

    It names the first NaN or infinity, or else the value of largest magnitude. Columns for which
    the mask `ignored` is true are passed over.
    """
    ignored = np.zeros(block.shape[1], bool) if ignored is None else ignored
    if is_sparse(block):
        worst = _magnitudes(block.data, ignored[block.indices]).argmax()
        row, column = int(rows_of(block, np.asarray(worst))), int(block.indices[worst])
    else:
        step = max(_VALUES_SEARCHED_AT_ONCE // block.shape[1], 1)
        strips = (block[first : first + step] for first in range(0, len(block), step))
        row = int(np.hstack([_magnitudes(each, ignored).max(axis=1) for each in strips]).argmax())
        column = int(_magnitudes(block[row], ignored).argmax())
    value = block[row, column]
    if np.isnan(value):
        return missing_value_error(row, column, choices)
    if np.isinf(value):
        return BadValueError(row, column, f"is {value}. Replace it, or remove the row.")
    return BadValueError(
        row,
        column,
        f"is {value:.3g}, and sums of squares of values this large overflow float64. Rescale the "
        "column, or remove the row if the value marks a gap.",
    )


def _magnitudes(values: Array, ignored: Array) -> Array:
    """Return absolute values, with NaN as infinity, and zero along the last axis if `ignored`."""
    magnitudes: Array = np.abs(values, dtype=np.float64, casting="same_kind")
    magnitudes[np.isnan(magnitudes)] = np.inf
    magnitudes[..., ignored] = 0
    return magnitudes
