"""`Moments` hold all that PCA needs to know of some rows, in a form that merges."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np

from streampca import wording
from streampca.core.arrays import Floats, as_matrix
from streampca.core.blocks import Tile, TileSize, are_small_integers, canonical, is_sparse
from streampca.core.kernels.accumulator import Accumulator
from streampca.core.kernels.blas_threads import single_thread
from streampca.core.kernels.choosing import new_kernel
from streampca.core.kernels.gram import SPARSE_TILE_ROWS, PanelMap, tile_rows, tiles
from streampca.core.kernels.pooling import pool_means
from streampca.core.reductions.gaps import Gaps, Means, Tally, gap_bytes, pool_tallies, tally_of
from streampca.core.reductions.reduction import Footprint, Reduction
from streampca.core.row_info import ROW_INFO, RawBlock
from streampca.errors import BadValueError, InputError
from streampca.options.spelling import called_from_python
from streampca.options.table import Missing, Precision
from streampca.sizes import SIZES
from streampca.stored import StoredAs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Moments(Tally):
    """Moments are the count, mean and centred Gram matrix of some rows.

    Make them with `Moments.of(rows)`, pool them with `+`, and solve them with `streampca.fit`.
    They take 8n² bytes for n columns, however many rows they stand for.

    Attributes
    ----------
    count : int
        Rows summed. `dropped` counts those left out for their gaps.
    weight : float
        Their total weight: 1 a row, unless they had `weights`.
    shift, remainder : ndarray of shape (n,)
        The column means, as a float64 and what rounding left over.
    gram : ndarray of shape (n, n)
        The upper triangle of (A − mean)ᵀ(A − mean), with zeros below it.
    gaps : ndarray of shape (n,)
        Missing values in each column. A column that is all gaps has zeros in the arrays above.
    mixed : bool
        Whether any of the rows were summed with `precision="mixed"`.
    """

    shift: Annotated[Floats, StoredAs("shift")]
    remainder: Annotated[Floats, StoredAs("remainder")]
    gram: Annotated[Floats, StoredAs("gram")]
    mixed: Annotated[bool, StoredAs("mixed")]

    @classmethod
    @called_from_python
    def of(cls, rows: Any, weights: Any = None) -> "Moments":
        """Return the moments of a dense or sparse 2-D array in memory, which may have no rows.

        `weights` says how many times each row counts.
        """
        sparse = is_sparse(rows)
        matrix = canonical(rows, "The array", copy=True) if sparse else as_matrix(rows)
        count, columns = matrix.shape
        row_info = np.zeros(count, ROW_INFO)
        row_info["weight"] = 1 if weights is None else checked_weights(weights, count, "weights")
        most_rows, integers = moments_tile_rows(columns, sparse), are_small_integers(matrix.dtype)
        largest = TileSize(most_rows, columns, not sparse, getattr(matrix, "nnz", None), integers)
        raw, tile = RawBlock(matrix, row_info=row_info), Tile(matrix)

        def each_tile() -> Iterator[Tile]:
            nonlocal tile
            for cut in tiles(0, count, most_rows):
                if (tile := raw[cut].unmasked(cut.start)).values.shape[0]:
                    yield tile

        try:
            with single_thread():
                return MomentsReduction(largest).reducer(map)(each_tile())
        except BadValueError as error:
            raise tile.placed(error) from None

    @property
    def columns(self) -> int:
        return len(self.shift)

    @property
    def mean(self) -> Floats:
        """This is the mean of each column, or NaN for one that is all missing."""
        return np.where(self.all_missing, np.nan, self.shift)

    @called_from_python
    def __add__(self, other: "Moments") -> "Moments":
        if type(other) is not type(self):
            return NotImplemented
        return self._absorbing(replace(other, gram=other.gram.copy()))

    def _absorbing(self, other: "Moments") -> "Moments":
        return absorb(self, other)

    def __radd__(self, other: int) -> "Moments":
        """Let `sum()` start from its 0."""
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"<Moments of {self.count:,} rows and {self.columns:,} columns>"


def checked_weights(given: Any, rows: int | None, name: str) -> Floats:
    """Return row weights as float64, and refuse any that is negative or not finite.

    There must be one for each of `rows` rows, unless that is None.
    """
    weights = np.asarray(given)
    expected = weights.size if rows is None else rows
    if weights.dtype.kind not in "biuf" or weights.shape != (expected,):
        raise InputError(
            f"{name} has the shape {wording.shape(weights.shape)} and the type {weights.dtype}. "
            "Give one number for each row."
        )
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise InputError(
            f"{name} is {weights[wrong][0]} in row {wrong.argmax()} (counting from 0). Give "
            "finite numbers, 0 or more."
        )
    return weights.astype(np.float64, copy=False)


def moments_tile_rows(columns: int, sparse: bool) -> int:
    """Return the rows of a tile in the moments pass. `sparse` says that all of the input is."""
    return SPARSE_TILE_ROWS if sparse else tile_rows(columns)


@np.errstate(all="ignore")  # the solve refuses sums that overflowed
def absorb(first: Moments, second: Moments) -> Moments:
    """Return `first + second` without a third Gram matrix, by overwriting that of `second`."""
    if first.columns != second.columns:
        raise InputError(
            f"Moments of {first.columns:,} and of {second.columns:,} columns cannot be pooled. "
            "Give rows of one width."
        )
    if first.missing != second.missing:
        raise InputError(
            f"Moments made with --missing {first.missing} and with --missing {second.missing} "
            "cannot be pooled. Make them alike."
        )
    tally, first_counts, second_counts = pool_tallies(first, second)
    gram = np.require(second.gram, np.float64, ["C", "A", "W"])  # as the kernels need it
    mixed = first.mixed or second.mixed
    if not second_counts:
        gram[...] = 0
    if first_counts:
        np.add(first.gram, gram, out=gram)
    if first_counts and second_counts:
        with single_thread():
            shift, remainder = pool_means(
                gram,
                np.array([first.weight, second.weight]),
                np.stack([first.shift, second.shift]),
                np.stack([first.remainder, second.remainder]),
                new_kernel(),
            )
    else:
        only = first if first_counts else second
        shift, remainder = only.shift, only.remainder
    return Moments(**vars(tally), shift=shift, remainder=remainder, gram=gram, mixed=mixed)


@dataclass(frozen=True, eq=False)
class MomentsReduction(Reduction[Moments]):
    """This reduction sums rows into their `Moments`."""

    precision: Precision = "float64"
    missing: Missing = "error"
    means: Means | None = None  # for gaps, where they are not simply zeros in columns left out
    weighted: bool = False

    result_type = Moments
    merge = staticmethod(absorb)

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Moments]:
        accumulator = Accumulator(self.tiles, self.precision, panel_map)
        mixed = self.precision == "mixed"

        def moments_of(tiles: Iterable[Tile]) -> Moments:
            accumulator.start()
            tally = Tally.blank(self.tiles.columns, self.missing)
            for tile in tiles:
                tally = self._add(accumulator, tally, tile)
            shift, remainder, gram = accumulator.finish()
            return Moments(**vars(tally), shift=shift, remainder=remainder, gram=gram, mixed=mixed)

        return moments_of

    def _add(self, accumulator: Accumulator, before: Tally, tile: Tile) -> Tally:
        """Add `tile` to `accumulator`, and return the tally of all the rows so far."""
        values, weights, rows = tile.values, tile.weights, tile.values.shape[0]
        # Where no column can be all gaps, any gap is an error that the sums show by themselves.
        if (
            self.missing == "error"
            and not (before.gaps if before.seen else Gaps(values[:1]).counts).any()
        ):
            accumulator.add(values, weights)
            weight = rows if weights is None else float(weights.sum())
            return replace(before, count=before.count + rows, weight=before.weight + weight)
        for cut in tiles(0, rows, self.tiles.part.rows):
            try:
                before = self._add_around_gaps(accumulator, before, tile.part(cut))
            except BadValueError as error:
                raise error.moved(cut.start) from None
        return before

    def _add_around_gaps(self, accumulator: Accumulator, before: Tally, tile: Tile) -> Tally:
        values, weights = tile.values, tile.weights
        gaps = Gaps(values)
        own, kept = tally_of(values, gaps, self.missing, weights)
        try:
            tally, before_counts, own_counts = pool_tallies(before, own)
        except BadValueError as error:
            raise error.moved(-before.seen) from None
        if before.count and not before_counts:
            accumulator.start()
        if own_counts:
            means = self.means
            filled = gaps.filled(means.shift if means else None)
            refine = partial(gaps.refine, means.remainder) if means and gaps.counts.any() else None
            if kept is not None:
                filled, weights = filled[kept], None if weights is None else weights[kept]
            try:
                accumulator.add(filled, weights, refine)
            except BadValueError as error:
                raise error.among(kept) from None
        return tally

    @property
    def gap_fill(self) -> Means | None:
        return self.means

    @property
    def footprint(self) -> Footprint:
        """A result is the Gram matrix, with room for eight vectors.

        Weighting a sparse tile copies it and scales its values, at 28 bytes for each.
        """
        tiles = self.tiles.part
        working = {
            "tiles": Accumulator.working_bytes(tiles, self.precision),
            "missing values": 0 if self.missing == "error" else gap_bytes(tiles),
            "weighted copies": 28 * (tiles.sparse_values or 0) if self.weighted else 0,
        }
        return Footprint(8 * tiles.columns * (tiles.columns + 8), working)

    @property
    def least_segment_rows(self) -> int:
        return 0 if self.tiles.dense else SIZES.least_sparse_segment_tiles * self.tiles.rows

    @property
    def gram_size(self) -> int:
        return self.tiles.columns
