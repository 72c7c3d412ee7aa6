"""Statistics that some fits need first: each column's mean and spread, and the median row total.

The median is exact, in memory that does not grow with the rows. A pass tallies the distinct totals,
which for counts are few. Where they are too many it tallies ranges instead, and the next pass looks
only inside the range that holds the median.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import scipy

from streampca.core.arrays import (
    Array,
    Block,
    Floats,
    Tile,
    TileSize,
    carve,
    for_each_value,
    is_sparse,
    weighted_sums,
    with_values,
    worst_value,
    zeros,
)
from streampca.core.kernels.compiled import new_kernel
from streampca.core.kernels.kernel import (
    UNDERFLOW_LIMIT,
    UNDERFLOW_SENTINEL,
    Centring,
    PanelMap,
    tiles,
)
from streampca.core.reductions.moments import two_sum
from streampca.core.reductions.reduction import (
    Footprint,
    MissingValues,
    Reduction,
    Tally,
    pool_tallies,
    tally_of,
)
from streampca.errors import BadValueError
from streampca.options.table import Missing
from streampca.sizes import SIZES, Sizes
from streampca.stored import StoredAs

_MEANS_POOLED_AT_ONCE = 1 << 16
_NEGLIGIBLE_SQUARES = 1e-28  # as a share, which a mean that is off by mere rounding adds

_Sums = tuple[Floats, Floats, Floats, Floats]  # weights, means in two terms, and squares

HISTOGRAM_BYTES = 16 * Sizes().most_median_bins


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Survey(Tally):
    """Each column's mean and spread, over the values that are present in the rows that are kept.

    `present`, `shifts` and `remainders` have the shape (groups, columns), and are zero where a
    group has no value. Each mean is its shift plus its remainder. `squares` has the shape
    (columns,).
    """

    # A row for each group of rows, or just one.
    present: Annotated[Floats, StoredAs("present")]  # the values' weight
    shifts: Annotated[Floats, StoredAs("shifts")]
    remainders: Annotated[Floats, StoredAs("remainders")]
    squares: Annotated[Floats, StoredAs("squares")]  # about each group's own means, in total

    _extensive = ("weight", "present", "squares")

    @property
    def shift(self) -> Floats:
        """Rounded mean of each column, in a survey of one group."""
        (only,) = self.shifts
        return only  # type: ignore[no-any-return]

    @property
    def remainder(self) -> Floats:
        """What rounding took from `shift`."""
        (only,) = self.remainders
        return only  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class SurveyReduction(Reduction[Survey]):
    """Reduction that surveys the columns, with a mean for each of `groups` row groups."""

    missing: Missing
    groups: int = 1

    result_type = Survey

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Survey]:
        scratch = self.new_scratch()

        def survey(tiles: Iterable[Tile]) -> Survey:
            total = self.blank()
            for tile in tiles:
                total = self.add(total, tile, scratch)
            return total

        return survey

    def new_scratch(self) -> Floats:
        return zeros((self.tiles.dense_values() if self.tiles.dense else 0,))

    def blank(self) -> Survey:
        """Return the survey of no rows."""
        shape = self.groups, self.tiles.columns
        return Survey(
            **vars(Tally.blank(self.tiles.columns, self.missing)),
            present=zeros(shape),
            shifts=zeros(shape),
            remainders=zeros(shape),
            squares=np.zeros(self.tiles.columns),
        )

    def add(self, total: Survey, tile: Tile, scratch: Floats) -> Survey:
        """Return the survey of `total` and `tile` together. It overwrites the arrays of `total`."""
        met, groups = np.zeros(1, int), None
        if self.groups > 1 and tile.row_info is not None:
            met, groups = np.unique(tile.row_info["group"], return_inverse=True)
        own, _ = survey_tile(tile.values, self.missing, scratch, tile.weights, groups)
        try:
            tally, total_counts, own_counts = pool_tallies(total, own)
        except BadValueError as error:
            raise error.moved(-total.seen) from None
        return _pooled(tally, total, total_counts, own if own_counts else None, met)

    @staticmethod
    def merge(first: Survey, second: Survey) -> Survey:
        tally, first_counts, second_counts = pool_tallies(first, second)
        groups = np.arange(len(first.present))
        return _pooled(tally, second, second_counts, first if first_counts else None, groups)

    @property
    def footprint(self) -> Footprint:
        """Memory: three float64 for each group and column, and three more a column.

        Pooling is allowed 16 float64 temporaries for each mean that it takes at once.
        """
        pooled = max(_MEANS_POOLED_AT_ONCE if self.groups > 1 else 0, self.tiles.columns)
        surveying = survey_tile_bytes(self.tiles, self.missing, self.groups)
        working = {"tiles": surveying, "pooling": 128 * pooled}
        return Footprint((24 * self.groups + 24) * self.tiles.columns, working)

    @property
    def least_segment_rows(self) -> int:
        return 16 * self.groups


def survey_tile_bytes(tiles: TileSize, missing: Missing, groups: int = 1) -> int:
    """Return the memory that `survey_tile` takes, with its scratch.

    A centred copy, temporaries and masks take 20 bytes for each dense value, or 36 for each stored
    one. Copying the rows that are kept adds 12, and a value's group adds 8. Each mean is allowed 12
    float64.
    """
    extra = (12 if missing == "drop" else 0) + (8 if groups > 1 else 0)
    dense = (20 + extra) * tiles.dense_values() if tiles.dense else 0
    means = 96 * min(groups, tiles.rows) * tiles.columns
    return dense + (36 + extra) * (tiles.sparse_values or 0) + means


@np.errstate(all="ignore")  # the results are checked instead
def survey_tile(
    block: Block,
    missing: Missing,
    scratch: Floats,
    weights: Floats | None = None,
    groups: Array | None = None,
) -> tuple[Survey, Floats]:
    """Return the survey of one block, and its centred values.

    For a dense block those lie in `scratch`, and are the kept rows less their means, with zeros for
    missing values. `groups` gives the group of each row, counting from 0.
    """
    gaps = MissingValues(block)
    tally, kept = tally_of(block, gaps, missing, weights)
    by = _Grouping(np.ones(block.shape[0]) if weights is None else weights, groups)
    if kept is not None:
        block, by = block[kept], by.only(kept)
    has_missing = bool(gaps.counts.any())
    if is_sparse(block):
        centred = block.data.copy()
        present, shifts, remainders, squares = _sparse_sums(block, centred, by, has_missing)
        squares = squares.sum(axis=0)
    else:
        centred = carve(scratch, block.shape, np.float64)
        present, shifts, remainders, squares = _dense_sums(block, centred, by, has_missing)
    if not np.isfinite(squares).all():
        raise worst_value(MissingValues(block).filled()).among(kept)
    means: dict[str, Any] = {"present": present, "shifts": shifts, "remainders": remainders}
    return Survey(**vars(tally), **means, squares=squares), centred


@np.errstate(all="ignore")
def sums_by_group(
    block: Block, scratch: Floats, weights: Floats | None, groups: Array
) -> tuple[Floats, Floats, Floats]:
    """Return each group's weight, mean and squares about that, of the values that are present."""
    by = _Grouping(np.ones(block.shape[0]) if weights is None else weights, groups)
    has_missing = bool(MissingValues(block).counts.any())
    if is_sparse(block):
        present, shifts, _, squares = _sparse_sums(block, block.data.copy(), by, has_missing)
    else:
        centred = carve(scratch, block.shape, np.float64)
        present, shifts, _, _ = _dense_sums(block, centred, by, has_missing)
        squares = by.sums(np.square(centred, out=centred))
    if not np.isfinite(squares).all():
        raise worst_value(MissingValues(block).filled())
    return present, shifts, squares


class _Grouping:
    """The groups of a tile's rows, for taking weighted sums over each."""

    def __init__(self, weights: Floats, groups: Array | None, count: int | None = None) -> None:
        self.weights, self.groups = weights, groups
        self.count = count or (1 if groups is None else int(groups.max()) + 1)
        self.places = np.zeros(len(weights), int) if groups is None else groups
        self.totals = np.bincount(self.places, weights, self.count).astype(np.float64)[:, None]
        self.kernel = new_kernel()

    def only(self, rows: Array) -> "_Grouping":
        groups = None if self.groups is None else self.groups[rows]
        return _Grouping(self.weights[rows], groups, self.count)

    def sums(self, tile: Array) -> Floats:
        if self.groups is None:
            return self.kernel.sum_columns(tile, weights=self.weights)[None]
        where, shape = (self.groups, np.arange(len(tile))), (self.count, len(tile))
        members = scipy.sparse.csr_array((self.weights, where), shape=shape)
        return self.kernel.times(members, tile.astype(np.float64, copy=False))

    def some_value(self, tile: Array, has_missing: bool) -> Floats:
        """Return one of the values of each group and column, or zero where there is none."""
        found = np.zeros((self.count, tile.shape[1]))
        # It is from the group's first heaviest row, since a light row may lie far from the mean.
        heaviest, firsts = np.argsort(-self.weights, kind="stable"), np.full(self.count, len(tile))
        np.minimum.at(firsts, self.places[heaviest], np.arange(len(tile)))
        met = firsts < len(tile)
        found[met] = tile[heaviest[firsts[met]]]
        for group in np.flatnonzero(np.isnan(found).any(axis=1)) if has_missing else ():
            members = tile if self.groups is None else tile[self.groups == group]
            found[group] = np.fmax.reduce(members)
        return np.where(np.isnan(found), 0, found)


def _dense_sums(block: Array, tile: Floats, by: _Grouping, has_missing: bool) -> _Sums:
    """Return the sums of `block`. Each group's part of each column is centred twice into `tile`."""
    gaps = np.isnan(block, order="C") if has_missing else None
    present = np.repeat(by.totals, tile.shape[1], axis=1) if gaps is None else by.sums(~gaps)
    divisor = np.where(present > 0, present, 1)

    def subtract(values: Array, means: Floats) -> tuple[Floats, Floats]:
        """Subtract `means`, and return the means of what is left, and its squares."""
        centring = Centring(means, by.groups, by.weights, gaps)
        sums, squares = by.kernel.subtract_means(values, centring, tile)
        return sums / divisor, squares

    # Going by way of one of its values gives a constant column a variance of exactly zero.
    pivot = by.some_value(block, has_missing)
    rough, _ = subtract(block, pivot)
    rest, squares = subtract(tile, rough)
    if not ((present * rest**2).sum(axis=0) <= _NEGLIGIBLE_SQUARES * squares).all():
        _, squares = subtract(tile, rest)
    shifts, remainders = two_sum(pivot, rough)
    tiny = np.flatnonzero((squares < UNDERFLOW_LIMIT) & present.any(axis=0))
    squares[tiny[tile[:, tiny].any(axis=0)]] += UNDERFLOW_SENTINEL
    return present, shifts, remainders + rest, squares


def _sparse_sums(block: Block, values: Floats, by: _Grouping, has_missing: bool) -> _Sums:
    """Return the sums of a sparse block, and centre its stored `values` in place.

    The zeros are counted by their weight, so nothing cancels. Each group has its own squares.
    """
    shape = by.count, block.shape[1]
    cells = block.indices
    if by.groups is not None:
        cells = cells + for_each_value(block, by.groups * shape[1])
    spread = scipy.sparse.csr_array(
        (values, cells, block.indptr), shape=(block.shape[0], shape[0] * shape[1])
    )

    def sums(values: Floats) -> Floats:
        return weighted_sums(with_values(spread, values), by.weights).reshape(shape)

    stored, gaps = sums(np.ones(len(values))), np.isnan(values) if has_missing else slice(0)
    unstored = np.maximum(by.totals - stored, 0)
    present = unstored + (sums(np.isfinite(values) * 1.0) if has_missing else stored)
    values[gaps], pivot = 0, np.zeros(shape)
    if (full := (unstored == 0) & (present > 0)).any():  # only these can have a large offset
        known = ~gaps if isinstance(gaps, np.ndarray) else slice(None)
        pivot.put(cells[known], values[known])
        pivot *= full
        values -= pivot.take(cells)
        values[gaps] = 0
    rest = sums(values) / np.where(present > 0, present, 1)
    values -= rest.take(cells)
    values[gaps] = 0
    squares = sums(values**2) + unstored * rest**2
    if (tiny := (squares.sum(axis=0) < UNDERFLOW_LIMIT) & stored.any(axis=0)).any():
        squares[0, tiny & sums(np.abs(values)).any(axis=0)] += UNDERFLOW_SENTINEL
    return present, *two_sum(pivot, rest), squares


@np.errstate(all="ignore")  # the solve refuses sums that overflowed
def _pooled(tally: Tally, into: Survey, counts: bool, other: Survey | None, at: Array) -> Survey:
    """Pool `other` into the groups `at` of `into`, whose arrays are overwritten.

    This is the rule of `pool_means`, with each mean's own weight. `counts` says whether the
    sums of `into` still count, and `other` is None if its own do not.
    """
    if into.count and not counts:
        for array in (into.present, into.shifts, into.remainders, into.squares):
            array[...] = 0
    if other is None:
        return replace(into, **vars(tally))
    at_once = max(_MEANS_POOLED_AT_ONCE // len(into.squares), 1)
    for theirs in tiles(0, len(at), at_once):
        ours = at[theirs]
        one, two = into.present[ours], other.present[theirs]
        if not one.any():  # as at the start of each segment, where there is nothing to pool with
            means = two_sum(other.shifts[theirs], other.remainders[theirs])
            into.shifts[ours], into.remainders[ours] = means
            into.present[ours] = two
            continue
        share = np.where(two > 0, two / (one + two), 0)
        anchor = np.where(one >= two, into.shifts[ours], other.shifts[theirs])
        offset = np.where(one > 0, (into.shifts[ours] - anchor) + into.remainders[ours], 0)
        step = np.where(two > 0, (other.shifts[theirs] - anchor) + other.remainders[theirs], 0)
        step -= offset
        into.shifts[ours], into.remainders[ours] = two_sum(anchor, offset + step * share)
        into.present[ours] = one + two
        between = step**2 * one * share
        between[(between < UNDERFLOW_LIMIT) & (step * one * two != 0)] += UNDERFLOW_SENTINEL
        np.add(into.squares, between.sum(axis=0), out=into.squares)
    return replace(into, **vars(tally), squares=into.squares + other.squares)


@dataclass(frozen=True, eq=False)
class Histogram:
    """The weight of the rows in each bin of some positive values, such as their totals.

    Positive floats sort as their bits do, so a bin is those bits without the last `bits_dropped`.
    """

    bins: Annotated[Array, StoredAs("bins")]
    weights: Annotated[Floats, StoredAs("weights")]
    bits_dropped: Annotated[int, StoredAs("bits_dropped")] = 0

    _extensive = ("weights",)

    @classmethod
    def of(cls, bins: Array, weights: Floats, bits_dropped: int) -> "Histogram":
        """Sum the weights of equal bins, and drop further bits until the bins are few enough."""
        order = bins.argsort(kind="stable")  # which merely merges runs that are in order
        bins, weights = bins[order], weights[order].astype(np.float64, copy=False)
        changes, most, more = bins[1:] ^ bins[:-1], SIZES.most_median_bins, 0
        if len(changes) >= most:  # neighbours stay apart while a bit in which they differ is kept
            more = int(np.partition(changes, -most)[-most]).bit_length()
        firsts = np.flatnonzero(np.append(True, changes >> more != 0))[: len(bins)]
        return cls(bins[firsts] >> more, np.add.reduceat(weights, firsts), bits_dropped + more)

    def plus(self, other: "Histogram") -> "Histogram":
        dropped = max(self.bits_dropped, other.bits_dropped)
        bins = [each.bins >> dropped - each.bits_dropped for each in (self, other)]
        return Histogram.of(np.concatenate(bins), np.append(self.weights, other.weights), dropped)

    def quantiles(self, levels: Sequence[float]) -> Floats:
        """Return quantiles as NumPy does, for rows of weight 1 at their bins' middles."""
        middles = (self.bins << self.bits_dropped | (1 << self.bits_dropped) >> 1).view(np.float64)
        cumulative = self.weights.cumsum()
        positions = np.array(levels) * (cumulative[-1] - 1)
        low, high = (
            middles[cumulative.searchsorted(end(positions), "right")] for end in (np.floor, np.ceil)
        )
        found: Floats = low + (high - low) * (positions % 1)
        return found

    def middle(self) -> tuple[float, float]:
        """Return bounds on the two middle values. They are exact if no bits were dropped."""
        cumulative = self.weights.cumsum()
        half = cumulative[-1] / 2
        low = self.bins[cumulative.searchsorted(half)]
        high = self.bins[cumulative.searchsorted(half, "right")]
        ends = np.array([low << self.bits_dropped, (high + 1 << self.bits_dropped) - 1])
        return float(ends.view(np.float64)[0]), float(ends.view(np.float64)[1])


@dataclass(frozen=True, eq=False)
class TotalsReduction(Reduction[Histogram]):
    """Reduction that bins the rows' totals. As in scanpy, totals of zero are left out."""

    between: tuple[float, float] = 0.0, np.inf  # where the median is known to lie

    result_type = Histogram

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Histogram]:
        def tally(tiles: Iterable[Tile]) -> Histogram:
            total = Histogram(np.empty(0, np.int64), np.empty(0))
            for tile in tiles:
                assert tile.measures is not None
                counted = tile.measures > 0
                weights = np.ones(len(counted)) if tile.weights is None else tile.weights
                bins = tile.measures[counted].clip(*self.between).view(np.int64)
                total = self.merge(total, Histogram(bins, weights[counted]))
            return total

        return tally

    @staticmethod
    def merge(first: Histogram, second: Histogram) -> Histogram:
        return first.plus(second)

    @property
    def parameters(self) -> object:
        return self.between

    @property
    def footprint(self) -> Footprint:
        """Memory: 16 bytes a bin with its weight, and ten times that to merge."""
        return Footprint(HISTOGRAM_BYTES, {"merging histograms": 10 * HISTOGRAM_BYTES})
