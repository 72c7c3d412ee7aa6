"""The count, mean and centred Gram matrix of some rows, and the inner loop that sums them.

Groups of rows are pooled from their means, by the rule of Chan, Golub and LeVeque (1979). The Gram
matrix of all the rows about their common mean is the sum of the groups' own, plus
Σ wᵢ (μᵢ − μ)(μᵢ − μ)ᵀ. Every term is positive, so nothing cancels.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np

from streampca import wording
from streampca.core.arrays import (
    ROW_INFO,
    Array,
    Block,
    Floats,
    RawBlock,
    Tile,
    TileSize,
    accumulator,
    are_small_integers,
    as_matrix,
    canonical,
    is_sparse,
    weighted_sums,
    with_rows_scaled,
    worst_value,
    zeros,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.device import current_device
from streampca.core.kernels.kernel import (
    SPARSE_TILE_ROWS,
    Kernel,
    PanelMap,
    Sums,
    flag_underflow,
    tile_rows,
    tiles,
)
from streampca.core.kernels.libraries import single_thread
from streampca.core.reductions.reduction import (
    Footprint,
    Means,
    MissingValues,
    Reduction,
    Tally,
    missing_value_bytes,
    pool_tallies,
    tally_of,
)
from streampca.errors import BadValueError, InputError
from streampca.options.parsing import called_from_python
from streampca.options.table import Missing, Precision
from streampca.sizes import SIZES
from streampca.stored import StoredAs

# Adjusts in place a shifted tile or, given their positions, the shifted columns of a sparse one.
# `rows=` says which of the tile's rows it is given.
Refine = Callable[..., None]

# Columns of a sparse tile that are fuller than this are multiplied faster as dense ones. Above a
# half they would have to be in any case.
_FULLEST_SPARSE = 0.3
_TILES_POOLED_AT_ONCE = 16
_WEIGHT_CLASS_BITS = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Moments(Tally):
    """The count, mean and centred Gram matrix of some rows.

    Make them with `Moments.of(rows)`, pool them with `+`, and solve them with `streampca.fit`.
    They take 8n² bytes for n columns, however many rows they stand for.

    Attributes
    ----------
    count : int
        Rows summed. `dropped` counts those left out for missing values.
    weight : float
        Their total weight: 1 a row, unless they had `weights`.
    shift, remainder : ndarray of shape (n,)
        The column means, as a float64 and what rounding left over.
    gram : ndarray of shape (n, n)
        The upper triangle of (A − mean)ᵀ(A − mean), with zeros below it.
    gaps : ndarray of shape (n,)
        Missing values in each column. One that is all missing has zeros in the arrays above.
    mixed : bool
        Whether any of the rows were summed with `precision="mixed"`.
    """

    shift: Annotated[Floats, StoredAs("shift")]
    remainder: Annotated[Floats, StoredAs("remainder")]
    gram: Annotated[Floats, StoredAs("gram")]
    mixed: Annotated[bool, StoredAs("mixed")]

    _extensive: ClassVar[tuple[str, ...]] = ("weight", "gram")

    @classmethod
    @called_from_python
    def of(cls, rows: Any, weights: Any = None) -> "Moments":
        """Return the moments of a dense or sparse 2-D array in memory, which may have no rows.

        `weights` says how many times each row counts.
        """
        sparse = is_sparse(rows)
        matrix = canonical(rows, "The array", copy=True) if sparse else as_matrix(rows)
        count, columns = matrix.shape
        row_info = None
        if weights is not None:
            row_info = np.zeros(count, ROW_INFO)
            row_info["weight"] = checked_weights(weights, count, "weights")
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
        """Mean of each column, or NaN for one that is all missing."""
        return np.where(self.all_missing, np.nan, self.shift)

    @called_from_python
    def __add__(self, other: "Moments") -> "Moments":
        if type(other) is not type(self):
            return NotImplemented
        return self._absorbing(replace(other, gram=other.gram.copy()))

    def _absorbing(self, other: "Moments") -> "Moments":
        return absorb(self, other)

    def _to_solve(self) -> "Moments":
        return self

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
    if sparse:
        return SPARSE_TILE_ROWS
    factor = SIZES.device_factor if current_device() else 1
    return min(factor * tile_rows(columns), SIZES.most_tile_rows)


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


def to_solve(moments: Moments) -> Moments:
    """Return the moments whose components are wanted, which may be those of residuals."""
    return moments._to_solve()


def absorb_any(first: Moments, second: Moments) -> Moments:
    """Pool two plain moments or two joint ones, overwriting the Gram matrix of `second`."""
    return first._absorbing(second)


def pool_means(
    gram: Sums, weights: Floats, shifts: Floats, remainders: Floats, kernel: Kernel
) -> tuple[Floats, Floats]:
    """Add the spread between groups to `gram`, and return their pooled shift and remainder.

    Row i of `shifts + remainders` is the mean of group i. Means stay in two terms because at an
    offset of 1e9 one float64 holds only seven digits of the differences between them.
    """
    anchor = shifts[np.argmax(weights)]
    offsets = (shifts - anchor) + remainders
    centre = kernel.sum_columns(offsets, weights=weights) / weights.sum()
    deviations = (offsets - centre) * np.sqrt(weights)[:, None]
    kernel.add_gram(gram, deviations)
    flag_underflow(gram, deviations)
    return two_sum(anchor, centre)


def two_sum(one: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Return the rounded sum, and exactly what rounding took from it (Knuth's TwoSum)."""
    total = one + other
    absorbed = total - one
    return total, (one - (total - absorbed)) + (other - absorbed)


def two_product(one: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Return the rounded product, and exactly what rounding took from it (Dekker's TwoProduct)."""

    def halves(values: Floats) -> tuple[Floats, Floats]:
        spread = values * (2**27 + 1)
        high = spread - (spread - values)
        return high, values - high

    product, (a, b), (c, d) = one * other, halves(one), halves(other)
    return product, ((a * c - product) + a * d + b * c) + b * d


class Accumulator:
    """Running sums of tiles. Call `start`, then `add` for each tile, then `finish`.

    Raw sums of squares cancel: with values near 1e8 and a spread of 1, rounding is as large as
    the variance. So each tile is shifted by the mean of the tile before it, which is known
    without another walk over the values. However the data drifts, the squares summed are then
    only a few times the squares about the overall mean, and that bounds the cancellation. Of a
    sparse tile only the fuller columns are shifted, by their own mean.

    A value that is not finite raises `BadValueError`.
    """

    def __init__(self, tiles: TileSize, precision: Precision, panel_map: PanelMap = map) -> None:
        self._mixed = precision == "mixed"
        self._columns = columns = tiles.columns
        self._part_rows = tiles.part.rows
        self._panel_map = panel_map
        self._dense_part = zeros((tiles.dense_part(_FULLEST_SPARSE),))
        # Entry 0 stands for the rows pooled so far, and the others for the tiles since.
        self._weights = np.zeros(_TILES_POOLED_AT_ONCE + 1)
        self._shifts = np.zeros((_TILES_POOLED_AT_ONCE + 1, columns))
        self._remainders = np.zeros_like(self._shifts)

    @staticmethod
    def working_bytes(tiles: TileSize, precision: Precision) -> int:
        """Return the memory held besides the Gram matrix that `finish` returns.

        The means take six float64 tables: the shifts, the remainders and pooling's temporaries.
        """
        # Checking for constant or missing columns takes a copy and a mask of a dense tile.
        column_checks = (tiles.itemsize + 1) * tiles.rows * tiles.columns if tiles.dense else 0
        split = tiles.split_bytes + 8 * tiles.dense_part(_FULLEST_SPARSE)
        means = 6 * 8 * (_TILES_POOLED_AT_ONCE + 1) * tiles.columns
        return new_kernel().gram_bytes(tiles, precision == "mixed") + column_checks + split + means

    def start(self) -> None:
        """Begin a new sum, and discard any that is under way."""
        vars(self).pop("_gram", None)  # before the next is made
        self._kernel = new_kernel(self._panel_map)  # so that no sum depends on the one before
        self._gram = self._kernel.resident(accumulator((self._columns, self._columns)))
        self._weights[0] = self._shifts[0] = self._remainders[0] = 0
        self._entries = 1
        self._previous_rows = 0
        self._previous_type: np.dtype[Any] | None = None

    @np.errstate(all="ignore")  # the results are checked instead
    def add(
        self, values: Block, weights: Floats | None = None, refine: Refine | None = None
    ) -> None:
        """Add a tile of at least one row, which stays unchanged. `weights` must be positive."""
        rows = values.shape[0]
        if not is_sparse(values):
            # The mean of a few rows is no guide to many more, nor that of light rows to heavy ones.
            # That of another type may lie outside this one's range.
            is_alike = rows <= 2 * self._previous_rows and values.dtype == self._previous_type
            if weights is not None or not is_alike:
                self._shift = self._rough_mean(values[: self._part_rows], weights)
            self._enter(*self._add_dense(values, weights, refine), rows, weights)
        elif weights is None:
            self._enter(*self._add_sparse(values, None, refine), rows, None)
        else:
            self._add_sparse_by_weight(values, weights, refine)
        self._previous_type = values.dtype

    @np.errstate(all="ignore")
    def finish(self) -> tuple[Floats, Floats, Floats]:
        """Return the mean's shift and remainder, and the Gram matrix about it.

        The caller owns all three.
        """
        self._pool()
        gram = self._kernel.collected(self._gram)
        del self._gram
        return self._shifts[0].copy(), self._remainders[0].copy(), gram

    def _enter(self, shift: Array, sums: Array, rows: int, weights: Floats | None) -> None:
        """Record the mean of a tile just added, from the column `sums` of its rows less `shift`."""
        entry = self._entries
        self._weights[entry] = rows if weights is None else weights.sum()
        self._previous_rows = rows if weights is None else 0
        self._shifts[entry] = shift
        self._remainders[entry] = sums / self._weights[entry]
        self._shift = shift + self._remainders[entry]
        self._entries += 1
        if self._entries == len(self._weights):
            self._pool()

    def _rough_mean(self, values: Array, weights: Floats | None) -> Floats:
        # Going by way of the first row gives a constant column exactly its value, and so a
        # variance of exactly zero.
        first: Floats = values[0].astype(np.float64)
        sums = self._kernel.sum_columns(values, first, weights)
        return first + sums / (len(values) if weights is None else weights.sum())

    def _add_dense(
        self, values: Array, weights: Floats | None, refine: Refine | None
    ) -> tuple[Array, Array]:
        """Add the tile's products, and return its shift and the column sums about that."""
        shift, gram = self._shift, self._gram
        if weights is None and are_small_integers(values.dtype):
            # The values stay whole, and this is no further from their mean than their spread.
            shift = np.rint(shift)
        elif weights is None and self._mixed and np.can_cast(values.dtype, "f4"):
            shift = shift.astype(np.float32).astype(np.float64)
        rows, pending = values, shift
        if refine:
            rows, pending = np.subtract(values, shift, dtype=np.float64), np.zeros_like(shift)
            refine(rows, None)
        sums = self._kernel.add_gram(gram, rows, pending, weights, mixed=self._mixed)
        # NaN and infinity show in the sums, and overflow in the diagonal, so the tile is not read.
        is_double = values.dtype.kind == "f" and values.itemsize > 4
        if not np.isfinite(gram.diagonal() if is_double or weights is not None else sums).all():
            raise worst_value(values)
        if is_double:
            flag_underflow(gram, rows, pending)
        return shift, sums

    def _add_sparse_by_weight(self, values: Block, weights: Floats, refine: Refine | None) -> None:
        """Add a sparse tile in parts whose rows have like weights.

        Unshifted columns lose digits to cancellation as far as the weights within a part differ.
        """
        classes = _doublings(weights, weights.max()) // _WEIGHT_CLASS_BITS
        for rows in (np.flatnonzero(classes == each) for each in np.unique(classes)):
            part = values if len(rows) == len(weights) else values[rows]
            try:
                added = self._add_sparse(part, weights[rows], refine and partial(refine, rows=rows))
            except BadValueError as error:
                raise error.among(rows) from None
            self._enter(*added, len(rows), weights[rows])

    def _add_sparse(
        self, values: Block, weights: Floats | None, refine: Refine | None
    ) -> tuple[Array, Array]:
        """Add the tile's products, and return its shift and the column sums about that.

        The shift is zero except in the fuller columns.
        """
        kernel = self._kernel
        tile = kernel.split(values, self._dense_part, _FULLEST_SPARSE)
        dense, shift = tile.dense, np.zeros(self._columns)
        shift[tile.dense_columns] = self._rough_mean(dense, weights)
        dense -= shift[tile.dense_columns]
        if refine:
            refine(dense, tile.dense_columns)
        if weights is None:
            sums = kernel.add_split_gram(self._gram, tile)
        else:
            sparse, roots = tile.sparse, np.sqrt(weights)
            sums = weighted_sums(sparse, weights)
            sums[tile.dense_columns] = kernel.sum_columns(dense, weights=weights)
            dense *= roots[:, None]
            kernel.add_split_gram(self._gram, replace(tile, sparse=with_rows_scaled(sparse, roots)))
        if not np.isfinite(self._gram.diagonal()).all():
            raise worst_value(values)
        flag_underflow(self._gram, dense, columns=tile.dense_columns)
        return shift, sums

    def _pool(self) -> None:
        """Move each waiting tile's squares from its shift to its own mean, then pool the means."""
        if self._entries == 1:
            return
        weights = self._weights[: self._entries]
        shifts, remainders = self._shifts[: self._entries], self._remainders[: self._entries]
        excess = remainders[1:] * np.sqrt(weights[1:, None])
        self._kernel.add_gram(self._gram, excess, sign=-1)
        shifts[0], remainders[0] = pool_means(self._gram, weights, shifts, remainders, self._kernel)
        weights[0] = weights.sum()
        self._entries = 1


def _doublings(small: Floats, large: float) -> Array:
    """Return log₂(large / small), rounded down. `np.log2` would vary with the CPU."""
    (fractions, exponents), (fraction, exponent) = np.frexp(small), np.frexp(large)
    return exponent - exponents - (fraction < fractions)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class MomentsReduction(Reduction[Moments]):
    """Reduction that sums rows into their `Moments`."""

    precision: Precision = "float64"
    missing: Missing = "error"
    means: Means | None = None  # for NaNs, where they are not simply zeros in columns left out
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
        # Where no column can be all missing, any NaN is an error that the sums show by themselves.
        if (
            self.missing == "error"
            and not (before.gaps if before.seen else MissingValues(values[:1]).counts).any()
        ):
            accumulator.add(values, weights)
            weight = rows if weights is None else float(weights.sum())
            return replace(before, count=before.count + rows, weight=before.weight + weight)
        for cut in tiles(0, rows, self.tiles.part.rows):
            try:
                before = self._add_with_missing(accumulator, before, tile.part(cut))
            except BadValueError as error:
                raise error.moved(cut.start) from None
        return before

    def _add_with_missing(self, accumulator: Accumulator, before: Tally, tile: Tile) -> Tally:
        values, weights = tile.values, tile.weights
        gaps = MissingValues(values)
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
        """Memory, in which a result is the Gram matrix and eight vectors.

        Weighting a sparse tile copies it and scales its values, at 28 bytes for each.
        """
        tiles = self.tiles.part
        working = {
            "tiles": Accumulator.working_bytes(tiles, self.precision),
            "missing values": 0 if self.missing == "error" else missing_value_bytes(tiles),
            "weighted copies": 28 * (tiles.sparse_values or 0) if self.weighted else 0,
        }
        return Footprint(8 * tiles.columns * (tiles.columns + 8), working)

    @property
    def least_segment_rows(self) -> int:
        return 0 if self.tiles.dense else SIZES.least_sparse_segment_tiles * self.tiles.rows

    @property
    def gram_size(self) -> int:
        return self.tiles.columns
