"""The choice of the most variable columns, by variance or dispersion, overall or within batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from streampca.core.arrays import (
    Array,
    Floats,
    Tile,
    accumulator,
    for_each_value,
    is_sparse,
    with_values,
    zeros,
)
from streampca.core.kernels.kernel import PanelMap, tiles
from streampca.core.prepare.row_steps import Log1p, stored_values
from streampca.core.reductions.reduction import (
    Footprint,
    MissingValues,
    Reduction,
    Tally,
    pool_tallies,
    tally_of,
)
from streampca.core.reductions.survey import (
    Survey,
    SurveyReduction,
    sums_by_group,
    survey_tile_bytes,
)
from streampca.errors import BadValueError, InputError
from streampca.options.table import Missing
from streampca.stored import StoredAs, nested_digest

_MEANS_AT_ONCE = 1 << 16
_BINS = 20
_FEWEST_FOR_A_TREND = 15  # distinct means, of which a parabola takes three tenths
_TIE = 1e-9  # normalised dispersions this close differ only by the order of their sums


def by_variance(squares: Floats, wanted: int) -> Array:
    """Return the indices of the `wanted` columns of largest variance. Ties go to the earlier."""
    return np.sort(np.argsort(-squares, kind="stable")[:wanted])


def by_dispersion(means: Floats, variances: Floats, wanted: int) -> Array:
    """Return the indices of the `wanted` columns of counts whose dispersion is largest.

    Constant columns are never chosen, and all that tie for the last place are.
    """
    return _highest(_normalized_dispersions(means, variances), wanted)


@np.errstate(all="ignore")
def in_batches(sums: Floats, usable: Array, wanted: int, of_counts: bool) -> Array:
    """Return the `usable` columns that most batches would choose, given `BatchSurvey.sums`.

    As in scanpy, ties go by the mean score, which is zero in a batch that has no count in a column.
    """
    votes, totals, scored = np.zeros((3, len(usable)))
    for weights, means, squares in (each[:, usable] for each in sums):
        scores = squares / np.maximum(weights - 1, 1)
        if not of_counts:
            votes[by_variance(scores, wanted)] += 1
        elif (met := np.flatnonzero(means > 0)).size:
            scores[met] = _normalized_dispersions(means[met], scores[met])
            votes[met[_highest(scores[met], wanted)]] += 1
        totals, scored = totals + np.nan_to_num(scores), scored + ~np.isnan(scores)
    order = np.lexsort((-totals / scored, -votes))
    return usable[np.sort(order[votes[order] > 0][:wanted])]


def expected_spreads(sums: Floats, rows_name: str) -> Floats:
    """Return each column's standard deviation in each batch, as its mean would lead one to expect.

    `sums` are a `BatchSurvey`'s, of raw counts. This is the trend of Stuart et al. (2019).
    """
    from skmisc.loess import loess

    spreads = np.ones(sums[:, 0].shape)
    for own, (weights, means, squares) in zip(spreads, sums, strict=True):
        varying = (squares > 0) & (weights > 1)
        variances = squares[varying] / (weights[varying] - 1)
        try:
            if (means < 0).any() or len(np.unique(means[varying])) < _FEWEST_FOR_A_TREND:
                raise ValueError
            trend = loess(np.log10(means[varying]), np.log10(variances), span=0.3, degree=2)
            trend.fit()
        except ValueError:
            raise InputError(
                f"{rows_name} gives seurat_v3 no trend of variance with mean: in some batch the "
                "values are no counts, or too many columns have the same mean. Leave out the "
                "rarest, as with --where 'column_nonzero>=10', or choose the flavor seurat."
            ) from None
        own[varying] = np.sqrt(10**trend.outputs.fitted_values)
    return spreads


def count_ceilings(sums: Floats, spreads: Floats) -> Floats:
    """Return the largest count that each batch may have in each column, for seurat_v3."""
    return sums[:, 1] + spreads * np.sqrt(sums[:, 0])


def by_standardized_variance(
    sums: Floats, clipped: Floats, spreads: Floats, usable: Array, wanted: int
) -> Array:
    """Return the `usable` columns whose `clipped` counts vary most beyond their expected `spreads`.

    As in scanpy's "seurat_v3", they go by their median rank in the batches that choose them, and
    then by how many those are.
    """
    ranks = np.full((len(sums), len(usable)), np.nan)
    for own, before, after, spread in zip(ranks, sums, clipped, spreads, strict=True):
        weights, means, squares = after[:, usable]
        squares = squares + weights * (means - before[1, usable]) ** 2
        scores = squares / np.maximum(weights - 1, 1) / spread[usable] ** 2
        best = np.argsort(-scores, kind="stable")[:wanted]
        own[best] = np.arange(len(best))
    votes = (~np.isnan(ranks)).sum(axis=0)
    met = np.flatnonzero(votes)
    order = np.lexsort((-votes[met], np.nanmedian(ranks[:, met], axis=0)))
    return usable[np.sort(met[order[:wanted]])]


def _highest(scores: Floats, wanted: int) -> Array:
    ranked = np.sort(scores[~np.isnan(scores)])[::-1][:wanted]
    return np.flatnonzero(scores >= ranked.min(initial=np.inf) - _TIE)


@np.errstate(all="ignore")
def _normalized_dispersions(means: Floats, variances: Floats) -> Floats:
    """Standardise the log of each column's variance over its mean, among those of about that mean.

    This is the rule of Satija et al. (2015), as scanpy's default flavour "seurat" applies it.
    """
    dispersions = np.log(variances / means)
    levels = np.log1p(means)
    inner_edges = np.linspace(levels.min(), levels.max(), _BINS + 1)[1:-1]
    bins = np.where(np.isfinite(dispersions), inner_edges.searchsorted(levels), -1)
    scores = np.full(len(means), np.nan)
    for members in (np.flatnonzero(bins == each) for each in range(_BINS)):
        own = dispersions[members]
        if len(own) == 1:
            scores[members] = 1
        elif len(own) and (spread := own.std(ddof=1)) > _TIE:
            scores[members] = (own - own.mean()) / spread
    return scores


@dataclass(frozen=True, eq=False)
class Surveys:
    """Surveys of the same rows as counts, and as the values that later steps will meet."""

    counts: Annotated[Survey, StoredAs("counts")]
    values: Annotated[Survey, StoredAs("values")]

    _extensive = ("counts", "values")


@dataclass(frozen=True, eq=False)
class CountsSurveyReduction(Reduction[Surveys]):
    """Reduction that surveys tiles as they come, then by groups, logged or both."""

    then: SurveyReduction
    log1p: bool

    result_type = Surveys

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], Surveys]:
        first, scratch = self._first, self.then.new_scratch()

        def survey(tiles: Iterable[Tile]) -> Surveys:
            counts, values = first.blank(), self.then.blank()
            for tile in tiles:
                counts, block = first.add(counts, tile, scratch), tile.values
                if self.log1p:
                    copy = stored_values(block).astype(np.float64)
                    block = with_values(block, copy) if is_sparse(block) else copy
                    Log1p().apply(block)
                values = self.then.add(values, replace(tile, values=block), scratch)
            return Surveys(counts, values)

        return survey

    @staticmethod
    def merge(first: Surveys, second: Surveys) -> Surveys:
        counts = SurveyReduction.merge(first.counts, second.counts)
        return Surveys(counts, SurveyReduction.merge(first.values, second.values))

    @property
    def footprint(self) -> Footprint:
        tiles, then = self.tiles, self.then.footprint
        values = max(tiles.dense_values() if tiles.dense else 0, tiles.sparse_values or 0)
        working = {**then.working, "logged copies": 16 * values}
        return Footprint(self._first.footprint.result + then.result, working)

    @property
    def least_segment_rows(self) -> int:
        return self.then.least_segment_rows

    @property
    def _first(self) -> SurveyReduction:
        return replace(self.then, groups=1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchSurvey(Tally):
    """Each batch's weight, mean and squares about that, of the values that are present."""

    sums: Annotated[Floats, StoredAs("sums")]  # (batches, 3, columns)

    _extensive = ("weight", "weights_and_squares")

    @property
    def weights_and_squares(self) -> Floats:
        """View of `sums` without the means."""
        return self.sums[:, ::2]


@dataclass(frozen=True, eq=False)
class BatchReduction(Reduction[BatchSurvey]):
    """Reduction that surveys each batch apart. It drops no row for missing values."""

    missing: Missing
    batches: tuple[str, ...]  # or one name, for rows that have none
    ceilings: Floats | None = None  # (batches, columns), that larger values are lowered to

    result_type = BatchSurvey

    def reducer(self, panel_map: PanelMap) -> Callable[[Iterable[Tile]], BatchSurvey]:
        scratch = zeros((self.tiles.dense_values() if self.tiles.dense else 0,))

        def survey(given: Iterable[Tile]) -> BatchSurvey:
            tally = Tally.blank(self.tiles.columns, self.missing)
            sums = accumulator((len(self.batches), 3, self.tiles.columns))
            for tile in given:
                own, _ = tally_of(
                    tile.values, MissingValues(tile.values), self.missing, tile.weights
                )
                try:
                    tally = pool_tallies(tally, own)[0]
                except BadValueError as error:
                    raise error.moved(-tally.seen) from None
                _add_by_batch(sums, self._lowered(tile), self._batches_of(tile), scratch)
            return BatchSurvey(**vars(tally), sums=sums)

        return survey

    @staticmethod
    def merge(first: BatchSurvey, second: BatchSurvey) -> BatchSurvey:
        for some in tiles(0, len(first.sums), _batches_at_once(first.sums)):
            if first.sums[some, 0].any():
                _pool_batches(second.sums[some], *first.sums[some].transpose(1, 0, 2))
        return replace(second, **vars(pool_tallies(first, second)[0]))

    @property
    def parameters(self) -> object:
        return (
            self.batches if self.ceilings is None else (self.batches, nested_digest(self.ceilings))
        )

    def _batches_of(self, tile: Tile) -> Array:
        if len(self.batches) == 1 or tile.row_info is None:
            return np.zeros(tile.values.shape[0], int)
        return tile.row_info["batch"]

    def _lowered(self, tile: Tile) -> Tile:
        if self.ceilings is None:
            return tile
        block, batches = tile.values, self._batches_of(tile)
        if not is_sparse(block):
            return replace(tile, values=np.minimum(block, self.ceilings[batches]))
        ceilings = self.ceilings[for_each_value(block, batches), block.indices]
        return replace(tile, values=with_values(block, np.minimum(block.data, ceilings)))

    @property
    def footprint(self) -> Footprint:
        tiles = self.tiles
        copied = 8 * (tiles.dense_values() if tiles.dense else 0) + 12 * (tiles.sparse_values or 0)
        at_once = min(max(_MEANS_AT_ONCE // tiles.columns, 1), len(self.batches))
        surveying = survey_tile_bytes(tiles, "mean", max(at_once, 1)) + 2 * copied
        working = {"tiles": surveying + 96 * max(at_once, 1) * tiles.columns}
        result = (24 * len(self.batches) + 8) * tiles.columns
        if self.ceilings is None:
            return Footprint(result, working)
        return Footprint(result, working | {"lowered copies": 3 * copied}, 2 * self.ceilings.nbytes)

    @property
    def least_segment_rows(self) -> int:
        return 16 * len(self.batches)


def _batches_at_once(sums: Floats) -> int:
    return max(_MEANS_AT_ONCE // int(sums.shape[2]), 1)


def _add_by_batch(sums: Floats, tile: Tile, batches: Array, scratch: Floats) -> None:
    met, groups = np.unique(batches, return_inverse=True)
    for some in tiles(0, len(met), _batches_at_once(sums)):
        rows = np.flatnonzero((some.start <= groups) & (groups < some.stop))
        weights = None if tile.weights is None else tile.weights[rows]
        try:
            found = sums_by_group(tile.values[rows], scratch, weights, groups[rows] - some.start)
        except BadValueError as error:
            raise error.among(rows) from None
        pooled = sums[met[some]]
        _pool_batches(pooled, *found)
        sums[met[some]] = pooled


@np.errstate(all="ignore")
def _pool_batches(into: Floats, weight: Floats, mean: Floats, squares: Floats) -> None:
    had = into[:, 0]
    share, step = np.where(weight > 0, weight / (had + weight), 0), mean - into[:, 1]
    into[:, 2] += squares + step**2 * had * share
    into[:, 1] += step * share
    had += weight
